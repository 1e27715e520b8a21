//! The sources that read vectors.

use manylane_kernel::vector::{Element, MAX_PREFILTER_SQUARES, MIN_PREFILTER_SQUARES, START_BITS};

use super::literal::literal;
use super::prelude;
use crate::Api;

/// One of the programs behind [`Vectors`](manylane_kernel::vector::Vectors), with what it computes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum VectorProgram {
    Map,
    Product(Element),
    Transform(Element),
    Prefilter,
}

impl VectorProgram {
    pub fn precision(self) -> Element {
        match self {
            Self::Map => Element::F64,
            Self::Product(precision) | Self::Transform(precision) => precision,
            Self::Prefilter => Element::F32,
        }
    }

    /// Without f64 it cannot read such numbers either.
    pub fn source(self, api: Api, with_f64: bool) -> String {
        let [least, most] =
            [MIN_PREFILTER_SQUARES, MAX_PREFILTER_SQUARES].map(|bound| literal(bound.into()));
        let (before, kernel) = match self {
            Self::Map => (measure(), include_str!("c/map.h")),
            Self::Product(precision) => (
                lists(precision) + "#define PREFILTERS 0\n",
                include_str!("c/product.h"),
            ),
            Self::Transform(precision) => (lists(precision), include_str!("c/transform.h")),
            Self::Prefilter => (
                lists(Element::F32)
                    + &format!(
                        "#define PREFILTERS 1\n#define MIN_SQUARES {least}\n#define MAX_SQUARES {most}\n"
                    ),
                include_str!("c/product.h"),
            ),
        };
        format!(
            "{}\n{before}{}{kernel}",
            prelude(api, with_f64),
            include_str!("c/rows.h")
        )
    }
}

fn lists(precision: Element) -> String {
    let real = precision.name();
    format!(
        "#define START_BITS {START_BITS}\ntypedef {real} real;\n{}",
        include_str!("c/lists.h")
    )
}

/// Defines `measure`.
pub(super) fn measure() -> String {
    lists(Element::F64) + include_str!("c/measure_lists.h")
}
