//! Checks [`Op::Measure`](crate::Op::Measure) and [`Vectors`] against their references.

use super::cases::CaseBuilder;
use super::{Case, CaseError, Rng};
use crate::vector::{
    Element, List, ListsBuf, Map, Matrix, Metric, NO_ANGLE, Prefilter, START_BITS, Transform,
    VectorRows, Vectors, gpus_transform, reference,
};
use crate::{BinaryOp, Bind, DeviceError, Other, RunStats, Sink, Table, Type};

/// The rows, their length and a matrix's columns, on both sides of every tile and step.
pub const VECTOR_SHAPES: [[usize; 3]; 7] = [
    [1, 1, 1],
    [7, 2, 3],
    [5, 8, 17],
    [131, 33, 129],
    [67, 64, 9],
    [3, 100, 270],
    [9, 1024, 35],
];

fn number(rng: &mut Rng) -> f64 {
    (rng.bits() >> 11) as f64 / (1_u64 << 52) as f64 - 1.0
}

fn plain(rng: &mut Rng, len: usize) -> Vec<f64> {
    (0..len).map(|_| number(rng)).collect()
}

/// One vector in three is zero, tiny or huge, or has a number that is not finite.
fn awkward(rng: &mut Rng, len: usize) -> Vec<f64> {
    let factor = match rng.below(4) {
        0 => rng.pick(&[
            0.0, 1e-170, 1e-42, 1e-21, 1e-13, 1e-6, 6e4, 1e13, 1e30, 1e160,
        ]),
        _ => 1.0,
    };
    let mut vector: Vec<f64> = plain(rng, len).iter().map(|x| x * factor).collect();
    if len > 0 && rng.below(12) == 0 {
        vector[rng.below(len)] = rng.pick(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY]);
    }
    vector
}

/// Each metric between each two types, before and after a filter.
pub(super) fn measures() -> Case {
    let mut case = CaseBuilder::new(12);
    let len = |rng: &mut Rng| {
        if rng.below(20) == 0 {
            rng.below(80)
        } else {
            71
        }
    };
    let columns = Element::ALL.map(|element| {
        case.lists(element, |rng| {
            let len = len(rng);
            awkward(rng, len)
        })
    });
    let fixed = Table::new(Type::F64, plain(&mut case.rng, 71));
    let fixed = Other::Table(case.table(&fixed));
    let mut outputs = vec![
        case.b
            .binary_with(BinaryOp::Shr, columns[0], START_BITS.into()),
    ];
    for (shift, metric) in Metric::ALL.into_iter().enumerate() {
        for (place, &column) in columns.iter().enumerate() {
            let other = Other::Column(columns[(place + shift) % 3]);
            outputs.extend([fixed, other].map(|other| case.b.measure(metric, column, other)));
        }
        let keep = case.one_in(2);
        case.b.filter(keep);
    }
    case.finish("distances between vectors", Sink::Emit(outputs))
}

/// One operation of [`Vectors`], on vectors of one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum VectorCase {
    Maps(Element),
    Product(Element),
    Transforms(Element),
    Prefilters(Element),
}

impl VectorCase {
    /// Every case.
    pub fn all() -> impl Iterator<Item = Self> {
        let kinds = [
            Self::Maps,
            Self::Product,
            Self::Transforms,
            Self::Prefilters,
        ];
        kinds.into_iter().flat_map(|kind| Element::ALL.map(kind))
    }

    /// What it checks, such as `matrix products of f32`.
    pub fn name(self) -> String {
        let (what, element) = match self {
            Self::Maps(element) => ("arithmetic on vectors", element),
            Self::Product(element) => ("matrix products", element),
            Self::Transforms(element) => ("Fourier transforms", element),
            Self::Prefilters(element) => ("similarity joins", element),
        };
        format!("{what} of {}", element.name())
    }

    /// Runs the case on `device`, with each of the [`shapes`](VECTOR_SHAPES).
    pub fn check(self, device: &dyn Vectors, shapes: &[[usize; 3]]) -> Result<(), CaseError> {
        shapes.iter().try_for_each(|&shape| {
            let (Self::Maps(element)
            | Self::Product(element)
            | Self::Transforms(element)
            | Self::Prefilters(element)) = self;
            let mut check = VectorCheck {
                device,
                element,
                shape,
                rng: Rng(shape[0] as u64),
                stats: RunStats::default(),
            };
            match self {
                Self::Maps(_) => check.maps(),
                Self::Product(_) => check.product(),
                Self::Transforms(_) => check.transforms(),
                Self::Prefilters(_) => Metric::ALL
                    .into_iter()
                    .try_for_each(|metric| check.prefilter(metric)),
            }
        })
    }
}

struct VectorCheck<'a> {
    device: &'a dyn Vectors,
    element: Element,
    shape: [usize; 3],
    rng: Rng,
    stats: RunStats,
}

fn rows(vectors: &ListsBuf, len: usize) -> VectorRows<'_> {
    VectorRows {
        lists: vectors.lists(),
        len,
        copy: None,
    }
}

fn size(vector: impl Iterator<Item = f64>) -> f64 {
    vector.map(|x| x * x).sum::<f64>().sqrt()
}

impl VectorCheck<'_> {
    fn draw(
        &mut self,
        count: usize,
        len: usize,
        kind: fn(&mut Rng, usize) -> Vec<f64>,
    ) -> Vec<Vec<f64>> {
        (0..count).map(|_| kind(&mut self.rng, len)).collect()
    }

    fn vectors(&mut self, len: usize, kind: fn(&mut Rng, usize) -> Vec<f64>) -> ListsBuf {
        ListsBuf::new(self.element, &self.draw(self.shape[0], len, kind))
    }

    fn epsilon(&self) -> f64 {
        match self.element {
            Element::F64 => f64::EPSILON,
            _ => f32::EPSILON.into(),
        }
    }

    /// Each vector of `want` comes with the most that one of its numbers may be off.
    fn expect(
        &self,
        got: List<'_>,
        want: impl Iterator<Item = (Vec<f64>, f64)>,
    ) -> Result<(), CaseError> {
        let want: Vec<_> = want
            .flat_map(|(vector, off)| vector.into_iter().map(move |x| (x, off)))
            .collect();
        let is_right = |&(got, &(want, off)): &(f64, &(f64, f64))| {
            got.to_bits() == want.to_bits()
                || (got - want).abs() < off
                || got.is_nan() && want.is_nan()
        };
        let at = got.iter().zip(&want).take_while(is_right).count();
        match (got.iter().nth(at), want.get(at)) {
            (None, None) => Ok(()),
            (got, want) => Err(CaseError::Mismatch(format!(
                "got {got:?} at position {at}, not {:?} (shape {:?})",
                want.map(|want| want.0),
                self.shape
            ))),
        }
    }

    fn maps(&mut self) -> Result<(), CaseError> {
        let len = self.shape[1];
        let vectors = self.vectors(len, awkward);
        for map in [
            Map::Add,
            Map::Subtract,
            Map::Scale,
            Map::Normalize,
            Map::Relu,
        ] {
            let others = self.draw(
                self.shape[0],
                if map == Map::Scale { 1 } else { len },
                awkward,
            );
            let others = ListsBuf::new(self.rng.pick(&Element::ALL), &others);
            let got =
                (self.device).map(map, rows(&vectors, len), others.lists(), &mut self.stats)?;
            let pairs = vectors.lists().iter().zip(others.lists().iter());
            self.expect(
                got.list(),
                pairs.map(|(a, b)| (reference::map(map, a, b), 0.0)),
            )?;
        }
        Ok(())
    }

    fn product(&mut self) -> Result<(), CaseError> {
        let [_, len, columns] = self.shape;
        let vectors = self.vectors(len, plain);
        let numbers = ListsBuf::new(
            self.element.precision(),
            &self.draw(1, len * columns, plain),
        );
        [false, true].into_iter().try_for_each(|is_transposed| {
            let matrix = Matrix {
                numbers: numbers.lists().get(0),
                columns,
                is_transposed,
            };
            let got = (self.device).product(rows(&vectors, len), matrix, &mut self.stats)?;
            let off =
                |row: List<'_>| len as f64 * self.epsilon() * row.iter().map(f64::abs).sum::<f64>();
            let want = vectors
                .lists()
                .iter()
                .map(|row| (reference::product(row, matrix), off(row)));
            self.expect(got.list(), want)
        })
    }

    fn transforms(&mut self) -> Result<(), CaseError> {
        let reals = self.shape[1];
        let of_spectrum = Transform::Forward.lengths(reals).1;
        for (transform, len) in [
            (Transform::Forward, reals),
            (Transform::Inverse(reals), of_spectrum),
        ] {
            let vectors = self.vectors(len, plain);
            let got = match (self.device).transform(transform, rows(&vectors, len), &mut self.stats)
            {
                Err(DeviceError::Declined(_)) if !gpus_transform(reals) => continue,
                got => got?,
            };
            let want = vectors
                .lists()
                .iter()
                .map(|row| reference::transform(transform, row));
            self.expect(
                got.list(),
                want.map(|want| {
                    let off = 4.0
                        * (2.0 + (reals as f64).log2())
                        * self.epsilon()
                        * size(want.iter().copied());
                    (want, off)
                }),
            )?;
        }
        Ok(())
    }

    /// Each query's limit is exactly its cost for one of the items, and half of them are near that item.
    fn prefilter(&mut self, metric: Metric) -> Result<(), CaseError> {
        let [count, len, columns] = self.shape;
        let (mut items, mut queries) = (
            self.draw(count, len, awkward),
            self.draw(columns, len, awkward),
        );
        for (place, query) in queries.iter_mut().enumerate().step_by(2) {
            (query.iter_mut().zip(&items[place % count])).for_each(|(q, x)| *q = x + 1e-6 * *q);
        }
        items.iter_mut().skip(4).step_by(9).for_each(Vec::clear);
        let [items, queries] = [items, queries].map(|all| ListsBuf::new(self.element, &all));
        let (mut numbers, mut squares, mut limits) = (Vec::new(), Vec::new(), Vec::new());
        for (place, query) in queries.lists().iter().enumerate() {
            squares.push(Prefilter::prepare(metric, query, &mut numbers));
            let limit = metric.cost(metric.measure(query, items.lists().get(place % count)));
            limits.push(if limit.is_finite() {
                limit
            } else {
                f64::INFINITY
            });
        }
        let prefilter = Prefilter {
            metric,
            queries: &numbers,
            squares: &squares,
            limits: &limits,
        };
        let kept = (self.device).prefilter(rows(&items, len), prefilter, &mut self.stats)?;
        for (row, item) in items.lists().iter().enumerate() {
            let is_out = item.is_empty() || item.iter().any(f64::is_nan);
            for place in 0..8 * prefilter.item_bytes() {
                let must_keep = match place < columns && !is_out {
                    true => must_keep(metric, queries.lists().get(place), item, limits[place]),
                    false => Some(false),
                };
                let is_kept =
                    kept[row * prefilter.item_bytes() + place / 8] >> (place % 8) & 1 == 1;
                if must_keep == Some(!is_kept) {
                    return Err(CaseError::Mismatch(format!(
                        "item {row} was {} for query {place} by {} (shape {:?})",
                        if is_kept { "kept" } else { "lost" },
                        metric.name(),
                        self.shape
                    )));
                }
            }
        }
        Ok(())
    }
}

/// Nothing is asked of a pair that is a little over its limit, or whose vectors are extreme.
fn must_keep(metric: Metric, query: List<'_>, item: List<'_>, limit: f64) -> Option<bool> {
    let score = metric.measure(query, item);
    let sizes = [query, item].map(|vector| size(vector.iter()));
    let margin = match metric {
        Metric::Cosine => 0.01,
        Metric::L2 => 0.1 * (sizes[0] + sizes[1]),
        Metric::Dot => 0.01 * sizes[0] * sizes[1],
    };
    match metric.cost(score) {
        _ if metric == Metric::Cosine && score == NO_ANGLE => None,
        cost if cost <= limit => Some(true),
        cost if cost > limit + margin && sizes.iter().all(|size| (1e-6..1e6).contains(size)) => {
            Some(false)
        }
        _ => None,
    }
}
