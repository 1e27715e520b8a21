//! Encodes the loop, for the System V calling convention. It touches only registers that a callee may.
//!
//! | Register | Holds |
//! |---|---|
//! | `rdi`, `rsi`, `rdx`, `rcx` | The arguments: the slots, the constants, the scratch lines and the rows |
//! | `r8`, `r9` | The iteration's first row, and that row's byte in a bitmap |
//! | `rax` | The address of the stream that was used last |
//! | `r10`, and AVX2's `ymm15` | Whatever one operation needs for a moment |

use iced_x86::Code::{self, *};
use iced_x86::Register::{self, R8, R9, R10, R10D, R10L, RAX, RCX, RDI, RDX, RSI, XMM15, YMM15};
use iced_x86::{Encoder, IcedError, Instruction, MemoryOperand, OpKind};
use manylane_kernel::{MathFunction, Type, math};

use super::body::{LOW_BITS, LOW_BYTES, LOW_HALVES, LOW_WORDS};
use super::{COPIES, Width};

const LINE_BYTES: usize = 64;

/// The lines in which a rare call keeps 32 vector registers and then the masks.
const SAVED_LINES: usize = 40;

#[derive(Clone, Copy, Debug)]
pub(super) enum Operand {
    Register(Register),
    /// A line of the constants.
    Constant(usize),
    /// Lines of the scratch memory.
    Total(usize),
    Spilled(usize),
    /// So many bytes into the iteration's rows of the stream at `rax`.
    Rows(Type, usize),
    Slot(usize),
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl Operand {
    fn memory(self) -> MemoryOperand {
        let (base, index, scale, offset) = match self {
            Self::Register(_) => unreachable!("a register has no address"),
            Self::Constant(line) => (RSI, Register::None, 1, LINE_BYTES * line),
            Self::Total(line) | Self::Spilled(line) => (RDX, Register::None, 1, LINE_BYTES * line),
            Self::Rows(Type::Bool, offset) => (RAX, R9, 1, offset),
            Self::Rows(ty, offset) => (RAX, R8, ty.bits() / 8, offset),
            Self::Slot(slot) => (RDI, Register::None, 1, 8 * slot),
        };
        MemoryOperand::with_base_index_scale_displ_size(base, index, scale, offset as i64, 1)
    }
}

/// Machine code, whose addresses count from its start.
pub(super) struct CodeBuffer {
    encoder: Encoder,
    pub len_bytes: u64,
}

impl Default for CodeBuffer {
    fn default() -> Self {
        Self {
            encoder: Encoder::new(64),
            len_bytes: 0,
        }
    }
}

impl CodeBuffer {
    pub fn add(&mut self, instruction: Result<Instruction, IcedError>) {
        let encoded = instruction.and_then(|it| self.encoder.encode(&it, self.len_bytes));
        self.len_bytes += encoded.expect("the operands fit the instruction") as u64;
    }

    pub fn into_bytes(mut self) -> Vec<u8> {
        self.encoder.take_buffer()
    }
}

pub(super) struct Assembler {
    width: Width,
    code: CodeBuffer,
    /// Where the loop begins.
    top: u64,
    /// The slot whose stream is at `rax`.
    stream: Option<usize>,
    total_lines: usize,
    saved_lines: usize,
}

impl Assembler {
    pub fn new(width: Width, total_lines: usize) -> Self {
        Self {
            width,
            code: CodeBuffer::default(),
            top: 0,
            stream: None,
            total_lines,
            saved_lines: 0,
        }
    }

    /// The vector registers that values may have, and the mask registers.
    pub fn files(&self) -> [Vec<Register>; 2] {
        let file = |first: Register, count: u32| (0..count).map(|n| first + n).collect();
        match self.width {
            Width::Avx2 => [file(Register::YMM0, 15), Vec::new()],
            Width::Avx512 => [file(Register::ZMM0, 32), file(Register::K1, 7)],
        }
    }

    pub fn first_free_line(&self) -> usize {
        self.total_lines + self.saved_lines
    }

    fn choose<T>(&self, avx2: T, avx512: T) -> T {
        if self.width == Width::Avx2 {
            avx2
        } else {
            avx512
        }
    }

    fn instruction(code: Code, operands: &[Operand], immediate: Option<u8>) -> Instruction {
        let mut instruction = Instruction::new();
        instruction.set_code(code);
        for (n, &operand) in (0..).zip(operands) {
            if let Operand::Register(register) = operand {
                instruction.set_op_register(n, register);
                continue;
            }
            let memory = operand.memory();
            instruction.set_op_kind(n, OpKind::Memory);
            instruction.set_memory_base(memory.base);
            instruction.set_memory_index(memory.index);
            instruction.set_memory_index_scale(memory.scale);
            instruction.set_memory_displ_size(memory.displ_size);
            instruction.set_memory_displacement64(memory.displacement as u64);
        }
        if let Some(immediate) = immediate {
            instruction.set_op_kind(operands.len() as u32, OpKind::Immediate8);
            instruction.set_immediate8(immediate);
        }
        instruction
    }

    pub fn operation(&mut self, code: Code, operands: &[Operand], immediate: Option<u8>) {
        self.code
            .add(Ok(Self::instruction(code, operands, immediate)));
    }

    fn plain<const N: usize>(&mut self, code: Code, operands: [Operand; N]) {
        self.operation(code, &operands, None);
    }

    /// Writes all that comes before the body. Returns where the function begins.
    pub fn begin(&mut self, has_rare: bool) -> usize {
        if has_rare {
            self.rare_subroutine();
        }
        let entry = self.code.len_bytes as usize;
        self.plain(Xor_r64_rm64, [R8.into(), R8.into()]);
        self.plain(Xor_r64_rm64, [R9.into(), R9.into()]);
        self.top = self.code.len_bytes;
        entry
    }

    pub fn end(mut self) -> Vec<u8> {
        let rows = (COPIES * self.width.lanes()) as i32;
        self.code.add(Instruction::with2(Add_rm64_imm8, R8, rows));
        self.code
            .add(Instruction::with2(Add_rm64_imm8, R9, rows / 8));
        self.plain(Cmp_r64_rm64, [R8.into(), RCX.into()]);
        self.code
            .add(Instruction::with_branch(Jb_rel32_64, self.top));
        self.plain(VEX_Vzeroupper, []);
        self.plain(Retnq, []);
        self.code.into_bytes()
    }

    pub fn save(&mut self, from: Register, to: Operand) {
        let vector = self.choose(VEX_Vmovupd_ymmm256_ymm, EVEX_Vmovupd_zmmm512_k1z_zmm);
        self.plain(
            if from.is_k() {
                VEX_Kmovw_m16_kr
            } else {
                vector
            },
            [to, from.into()],
        );
    }

    pub fn restore(&mut self, to: Register, from: Operand) {
        let vector = self.choose(VEX_Vmovupd_ymm_ymmm256, EVEX_Vmovupd_zmm_k1z_zmmm512);
        self.plain(
            if to.is_k() { VEX_Kmovw_kr_km16 } else { vector },
            [to.into(), from],
        );
    }

    pub fn broadcast(&mut self, to: Register, slot: usize) {
        let code = self.choose(VEX_Vbroadcastsd_ymm_m64, EVEX_Vbroadcastsd_zmm_k1z_xmmm64);
        self.plain(code, [to.into(), Operand::Slot(slot)]);
    }

    /// One copy's rows of a stream.
    fn rows(&mut self, slot: usize, ty: Type, copy: usize) -> Operand {
        if self.stream.replace(slot) != Some(slot) {
            self.plain(Mov_r64_rm64, [RAX.into(), Operand::Slot(slot)]);
        }
        Operand::Rows(ty, copy * self.width.lanes() * ty.bits() as usize / 8)
    }

    pub fn prefetch(&mut self, slot: usize, ty: Type) {
        self.rows(slot, ty, 0);
        for offset in (0..ty.len_bytes(COPIES * self.width.lanes())).step_by(LINE_BYTES) {
            self.plain(Prefetcht0_m8, [Operand::Rows(ty, offset)]);
        }
    }

    pub fn load(&mut self, to: Register, slot: usize, ty: Type, copy: usize) {
        let from = self.rows(slot, ty, copy);
        let (avx2, avx512) = match ty {
            Type::Bool => (VEX_Vpbroadcastb_ymm_xmmm8, VEX_Kmovb_kr_km8),
            Type::I8 => (VEX_Vpmovsxbq_ymm_xmmm32, EVEX_Vpmovsxbq_zmm_k1z_xmmm64),
            Type::U8 => (VEX_Vpmovzxbq_ymm_xmmm32, EVEX_Vpmovzxbq_zmm_k1z_xmmm64),
            Type::I16 => (VEX_Vpmovsxwq_ymm_xmmm64, EVEX_Vpmovsxwq_zmm_k1z_xmmm128),
            Type::U16 => (VEX_Vpmovzxwq_ymm_xmmm64, EVEX_Vpmovzxwq_zmm_k1z_xmmm128),
            Type::I32 => (VEX_Vpmovsxdq_ymm_xmmm128, EVEX_Vpmovsxdq_zmm_k1z_ymmm256),
            Type::U32 | Type::F32 => (VEX_Vpmovzxdq_ymm_xmmm128, EVEX_Vpmovzxdq_zmm_k1z_ymmm256),
            Type::I64 | Type::U64 | Type::F64 => return self.restore(to, from),
        };
        self.plain(self.choose(avx2, avx512), [to.into(), from]);
        if ty == Type::Bool && self.width == Width::Avx2 {
            // Two copies share a byte.
            let operands = [to.into(), to.into(), Operand::Constant(LOW_BITS + copy % 2)];
            self.plain(VEX_Vpand_ymm_ymm_ymmm256, operands);
            self.plain(VEX_Vpcmpeqq_ymm_ymm_ymmm256, operands);
        }
    }

    pub fn store(&mut self, from: Register, slot: usize, ty: Type, copy: usize) {
        let to = self.rows(slot, ty, copy);
        let (code, from) = match (self.width, ty.bits()) {
            (_, 64) => return self.save(from, to),
            (Width::Avx512, 1) => (VEX_Kmovb_m8_kr, from),
            (Width::Avx512, 8) => (EVEX_Vpmovqb_xmmm64_k1z_zmm, from),
            (Width::Avx512, 16) => (EVEX_Vpmovqw_xmmm128_k1z_zmm, from),
            (Width::Avx512, _) => (EVEX_Vpmovqd_ymmm256_k1z_zmm, from),
            (Width::Avx2, 1) => {
                self.plain(VEX_Vmovmskpd_r32_ymm, [R10D.into(), from.into()]);
                if copy % 2 == 1 {
                    self.operation(Shl_rm32_imm8, &[R10D.into()], Some(4));
                }
                ([Mov_rm8_r8, Or_rm8_r8][copy % 2], R10L)
            }
            (Width::Avx2, bits) => {
                self.restore(YMM15, Operand::Constant(LOW_HALVES));
                self.plain(
                    VEX_Vpermd_ymm_ymm_ymmm256,
                    [YMM15, YMM15, from].map(Operand::from),
                );
                let (shuffle, code) = match bits {
                    8 => (Some(LOW_BYTES), VEX_Vmovd_rm32_xmm),
                    16 => (Some(LOW_WORDS), VEX_Vmovq_xmmm64_xmm),
                    _ => (None, VEX_Vmovupd_xmmm128_xmm),
                };
                if let Some(line) = shuffle.map(Operand::Constant) {
                    self.plain(
                        VEX_Vpshufb_xmm_xmm_xmmm128,
                        [XMM15.into(), XMM15.into(), line],
                    );
                }
                (code, XMM15)
            }
        };
        self.plain(code, [to, from.into()]);
    }

    pub fn select(
        &mut self,
        to: Register,
        condition: Register,
        then: Operand,
        otherwise: Register,
    ) {
        let operands = [to.into(), otherwise.into(), then, condition.into()];
        if self.width == Width::Avx2 {
            return self.plain(VEX_Vblendvpd_ymm_ymm_ymmm256_ymm, operands);
        }
        let mut blend =
            Self::instruction(EVEX_Vpblendmq_zmm_k1z_zmm_zmmm512b64, &operands[..3], None);
        blend.set_op_mask(condition);
        self.code.add(Ok(blend));
    }

    /// The operand at `addend` is added to the product of the other two, and the first gets the result.
    pub fn fma(&mut self, operands: [Operand; 3], addend: usize, [product, sum]: [bool; 2]) {
        let form = 4 * addend + 2 * usize::from(product) + usize::from(sum);
        let (avx2, avx512) = FUSED[form];
        self.plain(self.choose(avx2, avx512), operands);
    }

    /// If any lane `is_rare`, has [`evaluate`] put the function of `argument` in `to`.
    pub fn rare(
        &mut self,
        function: MathFunction,
        to: Register,
        argument: Register,
        is_rare: Register,
    ) {
        // The test, and then a short jump, a move and a call.
        let (test, skipped_bytes) = (
            self.choose(VEX_Vtestpd_ymm_ymmm256, VEX_Kortestb_kr_kr),
            2 + 6 + 5,
        );
        self.plain(test, [is_rare.into(), is_rare.into()]);
        let after = self.code.len_bytes + skipped_bytes;
        let request = [
            function as usize,
            saved_line(to),
            saved_line(argument),
            self.width.lanes(),
        ];
        let request = u32::from_le_bytes(request.map(|number| number as u8));
        self.code.add(Instruction::with_branch(Je_rel8_64, after));
        self.code
            .add(Instruction::with2(Mov_r32_imm32, R10D, request));
        self.code.add(Instruction::with_branch(Call_rel32_64, 0));
        assert_eq!(self.code.len_bytes, after);
    }

    /// Calls [`evaluate`] with the request in `r10`, and changes no register but the one that it asks for.
    fn rare_subroutine(&mut self) {
        self.saved_lines = SAVED_LINES;
        let first_line = self.total_lines;
        let line = |register: Register| Operand::Spilled(first_line + saved_line(register));
        let vectors = self.files().concat();
        // With the two return addresses, an even number leaves the stack aligned.
        let words = [RAX, RCX, RDX, RSI, RDI, R8, R9, R10];
        vectors
            .iter()
            .for_each(|&register| self.save(register, line(register)));
        words
            .iter()
            .for_each(|&register| self.plain(Push_r64, [register.into()]));
        self.plain(VEX_Vzeroupper, []);
        self.plain(Lea_r64_m, [RDI.into(), Operand::Spilled(first_line)]);
        self.plain(Mov_r64_rm64, [RSI.into(), R10.into()]);
        self.code.add(Instruction::with2(
            Mov_r64_imm64,
            RAX,
            evaluate as *const () as u64,
        ));
        self.plain(Call_rm64, [RAX.into()]);
        words
            .iter()
            .rev()
            .for_each(|&register| self.plain(Pop_r64, [register.into()]));
        vectors
            .iter()
            .for_each(|&register| self.restore(register, line(register)));
        self.plain(Retnq, []);
    }
}

/// Where a rare call keeps a register.
fn saved_line(register: Register) -> usize {
    let (first, line) = match register {
        _ if register.is_k() => (Register::K0, 32),
        _ if register.is_zmm() => (Register::ZMM0, 0),
        _ => (Register::YMM0, 0),
    };
    register as usize - first as usize + line
}

/// The request's bytes are the function, the registers of its result and its argument, and the lanes.
extern "C" fn evaluate(registers: &mut [[f64; 8]; 32], request: u32) {
    let [function, result, argument, lanes] = request.to_le_bytes().map(usize::from);
    let arguments = registers[argument];
    for (result, x) in registers[result].iter_mut().zip(arguments).take(lanes) {
        *result = math::evaluate(MathFunction::ALL[function], x, x);
    }
}

/// By the addend's place, then whether the product is negated, then whether the addend is.
const FUSED: [(Code, Code); 12] = [
    (
        VEX_Vfmadd231pd_ymm_ymm_ymmm256,
        EVEX_Vfmadd231pd_zmm_k1z_zmm_zmmm512b64_er,
    ),
    (
        VEX_Vfmsub231pd_ymm_ymm_ymmm256,
        EVEX_Vfmsub231pd_zmm_k1z_zmm_zmmm512b64_er,
    ),
    (
        VEX_Vfnmadd231pd_ymm_ymm_ymmm256,
        EVEX_Vfnmadd231pd_zmm_k1z_zmm_zmmm512b64_er,
    ),
    (
        VEX_Vfnmsub231pd_ymm_ymm_ymmm256,
        EVEX_Vfnmsub231pd_zmm_k1z_zmm_zmmm512b64_er,
    ),
    (
        VEX_Vfmadd132pd_ymm_ymm_ymmm256,
        EVEX_Vfmadd132pd_zmm_k1z_zmm_zmmm512b64_er,
    ),
    (
        VEX_Vfmsub132pd_ymm_ymm_ymmm256,
        EVEX_Vfmsub132pd_zmm_k1z_zmm_zmmm512b64_er,
    ),
    (
        VEX_Vfnmadd132pd_ymm_ymm_ymmm256,
        EVEX_Vfnmadd132pd_zmm_k1z_zmm_zmmm512b64_er,
    ),
    (
        VEX_Vfnmsub132pd_ymm_ymm_ymmm256,
        EVEX_Vfnmsub132pd_zmm_k1z_zmm_zmmm512b64_er,
    ),
    (
        VEX_Vfmadd213pd_ymm_ymm_ymmm256,
        EVEX_Vfmadd213pd_zmm_k1z_zmm_zmmm512b64_er,
    ),
    (
        VEX_Vfmsub213pd_ymm_ymm_ymmm256,
        EVEX_Vfmsub213pd_zmm_k1z_zmm_zmmm512b64_er,
    ),
    (
        VEX_Vfnmadd213pd_ymm_ymm_ymmm256,
        EVEX_Vfnmadd213pd_zmm_k1z_zmm_zmmm512b64_er,
    ),
    (
        VEX_Vfnmsub213pd_ymm_ymm_ymmm256,
        EVEX_Vfnmsub213pd_zmm_k1z_zmm_zmmm512b64_er,
    ),
];
