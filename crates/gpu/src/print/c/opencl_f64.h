#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#define f64_to_bits(x) as_ulong(x)
#define f64_from_bits(x) as_double((u64)(x))
