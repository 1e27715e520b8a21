//! The loop's body for one vector of rows: machine operations on virtual registers.
//!
//! The methods here hide what AVX2 lacks. A boolean is a mask register in AVX-512, and a lane of all ones
//! or all zeros in AVX2. An operation that is asked for twice is made once.

use std::collections::HashMap;

use iced_x86::Code::{self, *};
use manylane_kernel::{MathFunction, Type};

use super::Width;

/// A virtual register, which is the position of the node that defines it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Virtual(pub usize);

/// An instruction in AVX2 and in AVX-512.
#[derive(Clone, Copy)]
pub(super) struct Opcode(Code, Code);

macro_rules! opcodes {
    ($($name:ident $avx2:ident $avx512:ident;)*) => {
        $(pub(super) const $name: Opcode = Opcode($avx2, $avx512);)*
    };
}

opcodes! {
    FLOAT_ADD VEX_Vaddpd_ymm_ymm_ymmm256 EVEX_Vaddpd_zmm_k1z_zmm_zmmm512b64_er;
    FLOAT_SUB VEX_Vsubpd_ymm_ymm_ymmm256 EVEX_Vsubpd_zmm_k1z_zmm_zmmm512b64_er;
    FLOAT_MUL VEX_Vmulpd_ymm_ymm_ymmm256 EVEX_Vmulpd_zmm_k1z_zmm_zmmm512b64_er;
    FLOAT_DIV VEX_Vdivpd_ymm_ymm_ymmm256 EVEX_Vdivpd_zmm_k1z_zmm_zmmm512b64_er;
    FIRST_IF_LESS VEX_Vminpd_ymm_ymm_ymmm256 EVEX_Vminpd_zmm_k1z_zmm_zmmm512b64_sae;
    FIRST_IF_GREATER VEX_Vmaxpd_ymm_ymm_ymmm256 EVEX_Vmaxpd_zmm_k1z_zmm_zmmm512b64_sae;
    SQRT VEX_Vsqrtpd_ymm_ymmm256 EVEX_Vsqrtpd_zmm_k1z_zmmm512b64_er;
    ROUND VEX_Vroundpd_ymm_ymmm256_imm8 EVEX_Vrndscalepd_zmm_k1z_zmmm512b64_imm8_sae;
    ADD VEX_Vpaddq_ymm_ymm_ymmm256 EVEX_Vpaddq_zmm_k1z_zmm_zmmm512b64;
    SUB VEX_Vpsubq_ymm_ymm_ymmm256 EVEX_Vpsubq_zmm_k1z_zmm_zmmm512b64;
    MUL_U32 VEX_Vpmuludq_ymm_ymm_ymmm256 EVEX_Vpmuludq_zmm_k1z_zmm_zmmm512b64;
    MUL_I32 VEX_Vpmuldq_ymm_ymm_ymmm256 EVEX_Vpmuldq_zmm_k1z_zmm_zmmm512b64;
    AND VEX_Vpand_ymm_ymm_ymmm256 EVEX_Vpandq_zmm_k1z_zmm_zmmm512b64;
    OR VEX_Vpor_ymm_ymm_ymmm256 EVEX_Vporq_zmm_k1z_zmm_zmmm512b64;
    XOR VEX_Vpxor_ymm_ymm_ymmm256 EVEX_Vpxorq_zmm_k1z_zmm_zmmm512b64;
    SHL VEX_Vpsllvq_ymm_ymm_ymmm256 EVEX_Vpsllvq_zmm_k1z_zmm_zmmm512b64;
    SHR VEX_Vpsrlvq_ymm_ymm_ymmm256 EVEX_Vpsrlvq_zmm_k1z_zmm_zmmm512b64;
    BOTH VEX_Vpand_ymm_ymm_ymmm256 VEX_Kandw_kr_kr_kr;
    EITHER VEX_Vpor_ymm_ymm_ymmm256 VEX_Korw_kr_kr_kr;
    DIFFER VEX_Vpxor_ymm_ymm_ymmm256 VEX_Kxorw_kr_kr_kr;
    ONLY_SECOND VEX_Vpandn_ymm_ymm_ymmm256 VEX_Kandnw_kr_kr_kr;
    FLOAT_TEST VEX_Vcmppd_ymm_ymm_ymmm256_imm8 EVEX_Vcmppd_kr_k1_zmm_zmmm512b64_imm8_sae;
    EQUAL VEX_Vpcmpeqq_ymm_ymm_ymmm256 EVEX_Vpcmpeqq_kr_k1_zmm_zmmm512b64;
}

/// The predicates of [`FLOAT_TEST`]. Adding [`OPPOSITE`] by exclusive or negates one.
pub(super) const IS_EQUAL: u8 = 0;
pub(super) const IS_LESS: u8 = 1;
pub(super) const IS_AT_MOST: u8 = 2;
pub(super) const IS_UNORDERED: u8 = 3;
const OPPOSITE: u8 = 4;

pub(super) const SIGN: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Node {
    /// A line of the routine's constants.
    Constant(usize),
    /// The word in a slot, in every lane.
    Scalar(usize),
    /// The rows of the stream whose address is in a slot.
    Load(usize, Type),
    Store(usize, Type, Virtual),
    Prefetch(usize, Type),
    /// The partial result of the reduction with this number.
    Total(usize),
    SetTotal(usize, Virtual),
    Unary(Code, Virtual, Option<u8>),
    /// Its last operand may be in memory.
    Binary(Code, Virtual, Virtual, Option<u8>),
    Select(Virtual, Virtual, Virtual),
    /// With whether the product, and the addend, are negated.
    Fma([Virtual; 3], [bool; 2]),
    /// The first, unless the third is true in some lane. Then it is the function of the second.
    Rare(MathFunction, [Virtual; 3]),
}

impl Node {
    pub fn operands(self) -> impl Iterator<Item = Virtual> {
        let operands = match self {
            Self::Store(.., a) | Self::SetTotal(_, a) | Self::Unary(_, a, _) => {
                [Some(a), None, None]
            }
            Self::Binary(_, a, b, _) => [Some(a), Some(b), None],
            Self::Select(a, b, c) => [a, b, c].map(Some),
            Self::Fma(all, _) | Self::Rare(_, all) => all.map(Some),
            _ => [None; 3],
        };
        operands.into_iter().flatten()
    }

    pub fn is_effect(self) -> bool {
        matches!(
            self,
            Self::Store(..) | Self::SetTotal(..) | Self::Prefetch(..)
        )
    }
}

pub(super) struct Body {
    pub width: Width,
    pub nodes: Vec<Node>,
    /// For each node, whether its value needs a mask register.
    pub is_mask: Vec<bool>,
    pub constants: Vec<[u64; 8]>,
    known: HashMap<(Node, bool), Virtual>,
    lines: HashMap<[u64; 8], usize>,
}

/// The lines that [`Body::new`] puts first, for moving AVX2's booleans and narrow integers.
pub(super) const LOW_BITS: usize = 0;
pub(super) const LOW_HALVES: usize = 2;
pub(super) const LOW_WORDS: usize = 3;
pub(super) const LOW_BYTES: usize = 4;

impl Body {
    pub fn new(width: Width) -> Self {
        let shuffles = [
            [1, 2, 4, 8],
            [16, 32, 64, 128],
            [2 << 32, 6 << 32 | 4, 0, 0],
            [0x0d0c_0908_0504_0100, 0, 0, 0],
            [0x0c08_0400, 0, 0, 0],
        ];
        Self {
            width,
            nodes: Vec::new(),
            is_mask: Vec::new(),
            constants: shuffles.map(|[a, b, c, d]| [a, b, c, d, 0, 0, 0, 0]).into(),
            known: HashMap::new(),
            lines: HashMap::new(),
        }
    }

    pub fn has_rare(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node, Node::Rare(..)))
    }

    pub fn is_wide(&self) -> bool {
        self.width == Width::Avx512
    }

    pub fn push(&mut self, node: Node, is_boolean: bool) -> Virtual {
        let is_mask = is_boolean && self.is_wide();
        *self.known.entry((node, is_mask)).or_insert_with(|| {
            self.nodes.push(node);
            self.is_mask.push(is_mask);
            Virtual(self.nodes.len() - 1)
        })
    }

    fn line(&mut self, bits: u64) -> Node {
        Node::Constant(*self.lines.entry([bits; 8]).or_insert_with(|| {
            self.constants.push([bits; 8]);
            self.constants.len() - 1
        }))
    }

    pub fn constant(&mut self, bits: u64) -> Virtual {
        let line = self.line(bits);
        self.push(line, false)
    }

    pub fn boolean(&mut self, value: bool) -> Virtual {
        let line = self.line(u64::from(value).wrapping_neg());
        self.push(line, true)
    }

    pub fn as_constant(&self, a: Virtual) -> Option<u64> {
        match self.nodes[a.0] {
            Node::Constant(line) => Some(self.constants[line][0]),
            _ => None,
        }
    }

    fn code(&self, Opcode(avx2, avx512): Opcode) -> Code {
        if self.is_wide() { avx512 } else { avx2 }
    }

    /// The operands and the immediate of `a`, if this instruction defines it.
    pub fn as_binary(&self, opcode: Opcode, a: Virtual) -> Option<(Virtual, Virtual, Option<u8>)> {
        match self.nodes[a.0] {
            Node::Binary(code, a, b, immediate) if code == self.code(opcode) => {
                Some((a, b, immediate))
            }
            _ => None,
        }
    }

    pub fn unary(&mut self, opcode: Opcode, a: Virtual, immediate: Option<u8>) -> Virtual {
        self.push(Node::Unary(self.code(opcode), a, immediate), false)
    }

    pub fn binary(&mut self, opcode: Opcode, a: Virtual, b: Virtual) -> Virtual {
        self.push(Node::Binary(self.code(opcode), a, b, None), false)
    }

    /// An operation whose operands may be swapped, to have a constant in memory.
    pub fn symmetric(&mut self, opcode: Opcode, a: Virtual, b: Virtual) -> Virtual {
        match self.as_constant(a) {
            Some(_) => self.binary(opcode, b, a),
            None => self.binary(opcode, a, b),
        }
    }

    pub fn with(&mut self, opcode: Opcode, a: Virtual, bits: u64) -> Virtual {
        let constant = self.constant(bits);
        self.binary(opcode, a, constant)
    }

    /// An operation that gives a boolean.
    pub fn test(
        &mut self,
        opcode: Opcode,
        a: Virtual,
        b: Virtual,
        immediate: Option<u8>,
    ) -> Virtual {
        self.push(Node::Binary(self.code(opcode), a, b, immediate), true)
    }

    pub fn not(&mut self, a: Virtual) -> Virtual {
        let always = self.boolean(true);
        match self.nodes[a.0] {
            Node::Binary(code, a, b, Some(predicate)) => {
                self.push(Node::Binary(code, a, b, Some(predicate ^ OPPOSITE)), true)
            }
            _ => self
                .as_opposite(a)
                .unwrap_or_else(|| self.test(DIFFER, a, always, None)),
        }
    }

    fn as_opposite(&self, a: Virtual) -> Option<Virtual> {
        let (opposite, other, _) = self.as_binary(DIFFER, a)?;
        (self.as_constant(other) == Some(u64::MAX)).then_some(opposite)
    }

    pub fn both(&mut self, a: Virtual, b: Virtual) -> Virtual {
        match ([a, b].map(|x| self.as_constant(x)), self.as_opposite(b)) {
            ([Some(u64::MAX), _], _) => b,
            ([_, Some(u64::MAX)], _) => a,
            (_, Some(opposite)) => self.test(ONLY_SECOND, opposite, a, None),
            _ => self.test(BOTH, a, b, None),
        }
    }

    pub fn select(&mut self, condition: Virtual, a: Virtual, b: Virtual) -> Virtual {
        match (
            self.as_binary(FLOAT_TEST, condition),
            self.as_opposite(condition),
        ) {
            (Some((x, y, Some(IS_LESS))), _) if (x, y) == (a, b) => {
                self.binary(FIRST_IF_LESS, a, b)
            }
            (Some((x, y, Some(IS_LESS))), _) if (y, x) == (a, b) => {
                self.binary(FIRST_IF_GREATER, a, b)
            }
            (_, Some(opposite)) => self.select(opposite, b, a),
            _ => self.push(Node::Select(condition, a, b), false),
        }
    }

    pub fn fma(&mut self, operands: [Virtual; 3]) -> Virtual {
        let negated = operands.map(|operand| {
            let (positive, sign, _) = self.as_binary(XOR, operand)?;
            (self.as_constant(sign) == Some(SIGN)).then_some(positive)
        });
        let [a, b, c] = negated.map(|positive| positive.is_some());
        let operands = [0, 1, 2].map(|n| negated[n].unwrap_or(operands[n]));
        self.push(Node::Fma(operands, [a != b, c]), false)
    }

    pub fn less(&mut self, a: Virtual, b: Virtual, is_signed: bool) -> Virtual {
        let node = match (self.is_wide(), is_signed) {
            (true, true) => {
                Node::Binary(EVEX_Vpcmpq_kr_k1_zmm_zmmm512b64_imm8, a, b, Some(IS_LESS))
            }
            (true, false) => {
                Node::Binary(EVEX_Vpcmpuq_kr_k1_zmm_zmmm512b64_imm8, a, b, Some(IS_LESS))
            }
            (false, true) => Node::Binary(VEX_Vpcmpgtq_ymm_ymm_ymmm256, b, a, None),
            (false, false) => {
                let [a, b] = [a, b].map(|x| match self.as_constant(x) {
                    Some(bits) => self.constant(bits ^ SIGN),
                    None => self.with(XOR, x, SIGN),
                });
                return self.less(a, b, true);
            }
        };
        self.push(node, true)
    }

    /// The lesser of two integers, or the greater.
    pub fn extreme(&mut self, a: Virtual, b: Virtual, is_signed: bool, is_min: bool) -> Virtual {
        let code = match (is_signed, is_min) {
            _ if !self.is_wide() => {
                let is_less = self.less(a, b, is_signed);
                return if is_min {
                    self.select(is_less, a, b)
                } else {
                    self.select(is_less, b, a)
                };
            }
            (true, true) => EVEX_Vpminsq_zmm_k1z_zmm_zmmm512b64,
            (true, false) => EVEX_Vpmaxsq_zmm_k1z_zmm_zmmm512b64,
            (false, true) => EVEX_Vpminuq_zmm_k1z_zmm_zmmm512b64,
            (false, false) => EVEX_Vpmaxuq_zmm_k1z_zmm_zmmm512b64,
        };
        self.symmetric(Opcode(code, code), a, b)
    }

    /// All ones where `a` is negative.
    pub fn sign(&mut self, a: Virtual) -> Virtual {
        if self.is_wide() {
            let count = self.constant(63);
            return self.shift_signed(a, count);
        }
        let zero = self.constant(0);
        self.less(a, zero, true)
    }

    pub fn shift_signed(&mut self, a: Virtual, count: Virtual) -> Virtual {
        if self.is_wide() {
            return self.binary(
                Opcode(INVALID, EVEX_Vpsravq_zmm_k1z_zmm_zmmm512b64),
                a,
                count,
            );
        }
        let sign = self.sign(a);
        if self.as_constant(count) == Some(63) {
            return sign;
        }
        let magnitude = self.binary(XOR, a, sign);
        let shifted = self.binary(SHR, magnitude, count);
        self.binary(XOR, shifted, sign)
    }

    /// The upper 32 bits.
    pub fn upper(&mut self, a: Virtual) -> Virtual {
        match self.as_constant(a) {
            Some(bits) => self.constant(bits >> 32),
            None => self.with(SHR, a, 32),
        }
    }

    pub fn multiply(&mut self, a: Virtual, b: Virtual) -> Virtual {
        if self.is_wide() {
            return self.symmetric(Opcode(INVALID, EVEX_Vpmullq_zmm_k1z_zmm_zmmm512b64), a, b);
        }
        let [a_high, b_high] = [a, b].map(|x| self.upper(x));
        let [low, left, right] =
            [(a, b), (a_high, b), (a, b_high)].map(|(x, y)| self.symmetric(MUL_U32, x, y));
        let cross = self.binary(ADD, left, right);
        let cross = self.with(SHL, cross, 32);
        self.binary(ADD, low, cross)
    }

    /// The nearest float to an integer.
    pub fn float_of(&mut self, a: Virtual, is_signed: bool) -> Virtual {
        if self.is_wide() {
            let code = match is_signed {
                true => EVEX_Vcvtqq2pd_zmm_k1z_zmmm512b64_er,
                false => EVEX_Vcvtuqq2pd_zmm_k1z_zmmm512b64_er,
            };
            return self.push(Node::Unary(code, a, None), false);
        }
        // Each half is planted in the mantissa of a power of two. Only the last addition rounds.
        let (low_unit, high_unit, offset) =
            (2_f64.powi(52), 2_f64.powi(84), u64::from(is_signed) << 63);
        let (low, high) = (self.with(AND, a, 0xffff_ffff), self.upper(a));
        let low = self.with(OR, low, low_unit.to_bits());
        let high = self.with(XOR, high, high_unit.to_bits() | offset >> 32);
        let high = self.with(
            FLOAT_SUB,
            high,
            (high_unit + low_unit + offset as f64).to_bits(),
        );
        self.binary(FLOAT_ADD, high, low)
    }

    /// A float towards zero. Out of range, the result has only its top bit if it is signed, and all bits
    /// otherwise. In AVX2 the float must be below 2^51.
    pub fn integer_of(&mut self, a: Virtual, is_signed: bool) -> Virtual {
        if self.is_wide() {
            let code = match is_signed {
                true => EVEX_Vcvttpd2qq_zmm_k1z_zmmm512b64_sae,
                false => EVEX_Vcvttpd2uqq_zmm_k1z_zmmm512b64_sae,
            };
            return self.push(Node::Unary(code, a, None), false);
        }
        let rounder = (1.5 * 2_f64.powi(52)).to_bits();
        let whole = self.unary(ROUND, a, Some(TOWARDS_ZERO));
        let planted = self.with(FLOAT_ADD, whole, rounder);
        self.with(SUB, planted, rounder)
    }
}

/// The modes of [`ROUND`].
pub(super) const DOWN: u8 = 9;
pub(super) const UP: u8 = 10;
pub(super) const TOWARDS_ZERO: u8 = 11;
