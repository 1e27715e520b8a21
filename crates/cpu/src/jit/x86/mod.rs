//! Machine code for a [`JitRegion`], as one loop in AVX2 or AVX-512.
//!
//! Every number lies in a 64-bit lane, an integer extended by its sign or by zeros. The loop's body is
//! written for one vector of rows, and then interleaved [`COPIES`] times, so that each copy's work fills
//! the others' waits. Nothing stays in a register from one iteration to the next.
//!
//! | Module | Job |
//! |---|---|
//! | `select` | Each operation of the IR, from the primitives |
//! | `body` | The primitives of each instruction set, over virtual registers |
//! | `allocate` | Interleaves the copies, and gives their values real registers |
//! | `assemble` | Encodes instructions, and the loop around them |
//! | `folds` | A second kind of loop, for the states of groups |

mod allocate;
mod assemble;
mod body;
mod folds;
mod select;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError};

use manylane_kernel::Fold;
use memmap2::{Mmap, MmapMut};

use super::JitRegion;
use crate::isa::Width;
use crate::layout::CacheLine;
use assemble::Assembler;
pub(crate) use folds::supports_folds;
pub(crate) use select::supports;

/// A multiply-add takes four cycles, so a polynomial needs at least this many to start one in each.
pub(crate) const COPIES: usize = 4;

/// The routines that are kept. Past this, all are forgotten.
const CACHED_ROUTINES: usize = 256;

/// What a routine does.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum RoutineSpec {
    Region(JitRegion),
    /// Of a grouping sink, with the words of a group. The processor must have a [`Width`].
    Folds(Vec<Fold>, usize),
}

/// A loop that is ready to be called.
pub(crate) struct Routine {
    /// Executable, and no longer writable.
    code: Mmap,
    entry: usize,
    constants: Vec<CacheLine>,
    /// The lines that it needs for itself. Each copy's partial result of each reduction comes first.
    pub scratch_lines: usize,
}

impl Routine {
    /// There is none if the system refuses generated code.
    pub fn get(spec: &RoutineSpec) -> Option<Arc<Self>> {
        type Slot = Arc<OnceLock<Option<Arc<Routine>>>>;
        static CACHE: LazyLock<Mutex<HashMap<RoutineSpec, Slot>>> = LazyLock::new(Mutex::default);

        let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
        if cache.len() >= CACHED_ROUTINES {
            cache.clear();
        }
        let slot = cache.entry(spec.clone()).or_default().clone();
        drop(cache);
        slot.get_or_init(|| Self::compile(spec).map(Arc::new))
            .clone()
    }

    fn compile(spec: &RoutineSpec) -> Option<Self> {
        let (bytes, entry, constants, scratch_lines) = match spec {
            RoutineSpec::Folds(folds, stride) => {
                (folds::assemble(folds, *stride), 0, Vec::new(), 0)
            }
            RoutineSpec::Region(region) => {
                let body = select::select(region);
                let mut assembler = Assembler::new(region.width, COPIES * region.totals.len());
                let entry = assembler.begin(body.has_rare());
                let scratch_lines = allocate::allocate(&body, &mut assembler);
                (assembler.end(), entry, body.constants, scratch_lines)
            }
        };
        let mut pages = MmapMut::map_anon(bytes.len()).ok()?;
        pages.copy_from_slice(&bytes);
        Some(Self {
            code: pages.make_exec().ok()?,
            entry,
            constants: constants.into_iter().map(CacheLine).collect(),
            scratch_lines,
        })
    }

    /// Runs the loop on `rows` rows. A region goes on to the end of a whole iteration.
    ///
    /// # Safety
    /// `slots` are laid out for its [`RoutineSpec`], their streams have all the rows that it takes, and
    /// `scratch` has [`scratch_lines`](Self::scratch_lines).
    pub unsafe fn call(&self, slots: &[u64], scratch: &mut [CacheLine], rows: usize) {
        type Entry = unsafe extern "C" fn(*const u64, *const CacheLine, *mut CacheLine, usize);
        if rows > 0 {
            // SAFETY: a `Width` exists only for a processor that has it and a system with the System V
            // calling convention, for which this function was written. The caller answers for the rest.
            unsafe {
                let entry =
                    std::mem::transmute::<*const u8, Entry>(self.code[self.entry..].as_ptr());
                entry(
                    slots.as_ptr(),
                    self.constants.as_ptr(),
                    scratch.as_mut_ptr(),
                    rows,
                );
            }
        }
    }
}
