typedef double f64;
#define f64_to_bits(x) ((u64)__double_as_longlong(x))
#define f64_from_bits(x) __longlong_as_double((i64)(x))
#if __CUDA_ARCH__ >= 600
#define atomic_add_f64(at, term) atomicAdd((f64*)(at), term)
#endif
