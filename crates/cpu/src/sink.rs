//! Collects the rows that have passed all of a plan's steps.

use manylane_kernel::{ColumnBuf, Emitted, Groups, HeldGroups, Outcome, Scalar, Type};

use crate::group::GroupTable;
use crate::reduce::Reducer;
use crate::tile::{Live, Register, Tile};
use crate::{Isa, bits, output};

pub(crate) struct Total {
    pub reducer: Reducer,
    pub identity: Scalar,
    pub value: Register,
    pub mask: Register,
    /// The bits of the result so far.
    pub bits: u64,
}

pub(crate) enum SinkKind {
    Emit {
        types: Vec<Type>,
        outputs: Vec<Register>,
        reports_kept: bool,
        emitted: Emitted,
    },
    Reduce(Vec<Total>),
    Group {
        operands: Vec<Register>,
        table: GroupTable,
        none: Groups,
    },
}

pub(crate) struct Sink {
    pub isa: Isa,
    /// The registers that it reads.
    pub live: Live,
    pub kind: SinkKind,
}

impl Sink {
    /// Begins a morsel of `rows` rows.
    pub fn start(&mut self, rows: usize) {
        match &mut self.kind {
            SinkKind::Emit {
                types,
                reports_kept,
                emitted,
                ..
            } => {
                let columns = types.iter();
                *emitted = Emitted {
                    rows: 0,
                    kept: reports_kept.then(|| output::with_capacity(Type::Bool, rows)),
                    columns: (columns.map(|&ty| output::with_capacity(ty, rows))).collect(),
                };
            }
            SinkKind::Reduce(totals) => totals.iter_mut().for_each(|t| t.bits = t.identity.bits()),
            SinkKind::Group { .. } => {}
        }
    }

    /// The rows of the morsel so far, if it emits them.
    pub fn emitted(&mut self) -> Option<&mut Emitted> {
        match &mut self.kind {
            SinkKind::Emit { emitted, .. } => Some(emitted),
            _ => None,
        }
    }

    /// Takes over the groups of `other`, which is for the same kernel. Returns whether it has JIT code for them.
    pub fn inherit(&mut self, other: &mut Self) -> bool {
        if let (SinkKind::Group { table, .. }, SinkKind::Group { table: old, .. }) =
            (&mut self.kind, &mut other.kind)
        {
            std::mem::swap(table, old);
            return table.generate();
        }
        false
    }

    /// Takes the tile's rows that are alive.
    ///
    /// # Safety
    /// The tile's registers hold the values of the plan that this sink was made with.
    pub unsafe fn add(&mut self, tile: &mut Tile) {
        let left = bits::count(self.isa, tile.alive());
        let compacts = match self.kind {
            SinkKind::Emit { .. } => left < tile.rows() && !self.live.is_empty(),
            SinkKind::Reduce(_) => false,
            // A dropped row costs a fold as much as one that is kept.
            SinkKind::Group { .. } => 3 * left < 2 * tile.rows(),
        };
        if left == 0 {
            return;
        }
        // SAFETY: the plan lists the live registers with their types. Each column and each reducer
        // was made for its register's type, masks are booleans, and groups read only words.
        unsafe {
            if compacts {
                tile.compact(&self.live);
            }
            match &mut self.kind {
                SinkKind::Emit {
                    outputs, emitted, ..
                } => {
                    for (&register, column) in outputs.iter().zip(&mut emitted.columns) {
                        output::append(self.isa, column, tile.source(register), left);
                    }
                    emitted.rows += left;
                }
                SinkKind::Reduce(totals) => {
                    for total in totals {
                        let chosen = &tile.rows_where(total.mask)[..tile.blocks()];
                        let values = tile.source(total.value);
                        total.bits = total.reducer.apply(total.bits, values, chosen);
                    }
                }
                SinkKind::Group {
                    operands, table, ..
                } => {
                    let operands: Vec<&[u64]> = operands.iter().map(|&r| tile.values(r)).collect();
                    table.add(&operands, tile.rows(), tile.alive());
                }
            }
        }
    }

    /// Ends a tile that began with `rows` rows.
    pub fn end_tile(&mut self, tile: &Tile, rows: usize) {
        if let SinkKind::Emit { emitted, .. } = &mut self.kind
            && let Some(kept) = &mut emitted.kept
        {
            bits::append(kept, &tile.survivors(), rows);
        }
    }

    /// The result of the morsel so far.
    pub fn outcome(&mut self) -> Outcome {
        match &mut self.kind {
            SinkKind::Emit { emitted, .. } => {
                let shrink = |column: &mut ColumnBuf| column.words.shrink_to_fit();
                emitted.columns.iter_mut().for_each(shrink);
                Outcome::Emitted(std::mem::take(emitted))
            }
            SinkKind::Reduce(totals) => {
                let scalar = |t: &Total| Scalar::from_bits(t.identity.ty(), t.bits).canonical();
                Outcome::Reduced(totals.iter().map(scalar).collect())
            }
            SinkKind::Group { none, .. } => Outcome::Grouped(none.clone()),
        }
    }

    pub fn held(&self) -> HeldGroups {
        match &self.kind {
            SinkKind::Group { table, .. } => table.held(),
            _ => HeldGroups::default(),
        }
    }

    pub fn flush(&mut self) -> Option<Groups> {
        match &mut self.kind {
            SinkKind::Group { table, .. } => Some(table.flush()),
            _ => None,
        }
    }
}
