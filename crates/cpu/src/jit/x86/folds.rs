//! One scalar loop that adds each row to all the folds of its group.
//!
//! A pass for each fold finds the group again each time, and with few groups it waits for its own last
//! store. Here the folds share the first and overlap the second.

use iced_x86::Code::*;
use iced_x86::Register::{
    self, EAX, R8, R9, R10, R11, R12, R13, R14, R15, RAX, RBP, RBX, RCX, RDI, RDX, RSI, XMM0,
};
use iced_x86::{Instruction, MemoryOperand};
use manylane_kernel::Fold;

use super::assemble::CodeBuffer;

/// The slots have the address of each row's group number, as a `u32`, and of the first group's state.
/// Those of the folds' values follow.
const NUMBERS: usize = 0;
const STATES: usize = 1;
const VALUES: usize = 2;

/// These keep the addresses of the first folds' values. All are put back afterwards.
const STREAMS: [Register; 7] = [R9, RBX, RBP, R12, R13, R14, R15];

pub(crate) fn supports_folds(folds: &[Fold]) -> bool {
    !folds.is_empty()
        && !folds
            .iter()
            .any(|fold| matches!(fold, Fold::Moments(..) | Fold::PairMoments(..)))
}

/// For groups that are `stride` words apart.
pub(super) fn assemble(folds: &[Fold], stride: usize) -> Vec<u8> {
    let at = |base, words: usize| MemoryOperand::with_base_displ_size(base, 8 * words as i64, 1);
    let streams = &STREAMS[..folds.len().min(STREAMS.len())];
    let mut code = CodeBuffer::default();
    for (number, &stream) in streams.iter().enumerate() {
        code.add(Instruction::with1(Push_r64, stream));
        code.add(Instruction::with2(
            Mov_r64_rm64,
            stream,
            at(RDI, VALUES + number),
        ));
    }
    code.add(Instruction::with2(Mov_r64_rm64, RSI, at(RDI, NUMBERS)));
    code.add(Instruction::with2(Mov_r64_rm64, RDX, at(RDI, STATES)));
    code.add(Instruction::with2(Xor_r64_rm64, R8, R8));
    let (top, mut word) = (code.len_bytes, 0);
    code.add(Instruction::with2(
        Mov_r32_rm32,
        EAX,
        MemoryOperand::with_base_index_scale(RSI, R8, 4),
    ));
    code.add(Instruction::with3(
        Imul_r64_rm64_imm32,
        RAX,
        RAX,
        8 * stride as i32,
    ));
    code.add(Instruction::with2(Add_r64_rm64, RAX, RDX));
    for (number, fold) in folds.iter().enumerate() {
        let stream = streams.get(number).copied().unwrap_or_else(|| {
            code.add(Instruction::with2(
                Mov_r64_rm64,
                R10,
                at(RDI, VALUES + number),
            ));
            R10
        });
        let (value, state) = (
            MemoryOperand::with_base_index_scale(stream, R8, 8),
            at(RAX, word),
        );
        let instructions = match fold {
            Fold::Sum(_) => vec![
                Instruction::with2(Mov_r64_rm64, R10, value),
                Instruction::with2(Add_rm64_r64, state, R10),
            ],
            Fold::WideSum(_) => vec![
                Instruction::with2(Mov_r64_rm64, R10, value),
                Instruction::with2(Mov_r64_rm64, R11, R10),
                Instruction::with2(Sar_rm64_imm8, R11, 63),
                Instruction::with2(Add_rm64_r64, state, R10),
                Instruction::with2(Adc_rm64_r64, at(RAX, word + 1), R11),
            ],
            Fold::FloatSum(_) => vec![
                Instruction::with2(VEX_Vmovsd_xmm_m64, XMM0, value),
                Instruction::with3(VEX_Vaddsd_xmm_xmm_xmmm64, XMM0, XMM0, state),
                Instruction::with2(VEX_Vmovsd_m64_xmm, state, XMM0),
            ],
            Fold::Max(_) => vec![
                Instruction::with2(Mov_r64_rm64, R10, value),
                Instruction::with2(Mov_r64_rm64, R11, state),
                Instruction::with2(Cmp_r64_rm64, R10, R11),
                Instruction::with2(Cmovb_r64_rm64, R10, R11),
                Instruction::with2(Mov_rm64_r64, state, R10),
            ],
            Fold::Moments(..) | Fold::PairMoments(..) => {
                unreachable!("no code is generated for moments")
            }
        };
        instructions
            .into_iter()
            .for_each(|instruction| code.add(instruction));
        word += fold.words();
    }
    code.add(Instruction::with1(Inc_rm64, R8));
    code.add(Instruction::with2(Cmp_r64_rm64, R8, RCX));
    code.add(Instruction::with_branch(Jb_rel32_64, top));
    (streams.iter().rev()).for_each(|&stream| code.add(Instruction::with1(Pop_r64, stream)));
    code.add(Ok(Instruction::with(Retnq)));
    code.into_bytes()
}
