//! A kernel's tables on the device. Runners that were given the same ones share one copy.

use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use manylane_kernel::{DeviceError, RunStats, Table};

use super::DeviceContext;
use crate::driver::{Driver, Result};
use crate::memory::Allocation;
use crate::memory::MemoryBudget;
use crate::sync::lock;

pub struct Tables<D: Driver> {
    pub allocation: Allocation<D>,
    /// For each table, where it begins in the buffer and its last position.
    pub parameters: Vec<u64>,
    tables: Vec<Table>,
}

/// The tables that some runner of a program holds.
pub struct UploadedTables<D: Driver>(Mutex<Vec<Weak<Tables<D>>>>);

impl<D: Driver> UploadedTables<D> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// `tables` on the device, uploaded unless they are there already.
    pub fn get(
        &self,
        tables: &[Table],
        context: &DeviceContext<D>,
        budget: MemoryBudget,
        stats: &mut RunStats,
    ) -> Result<Arc<Tables<D>>> {
        let mut all = lock(&self.0);
        all.retain(|known| known.strong_count() > 0);
        let is_same =
            |known: &Arc<Tables<D>>| known.tables.iter().zip(tables).all(|(a, b)| a.is(b));
        if let Some(known) = all.iter().filter_map(Weak::upgrade).find(is_same) {
            return Ok(known);
        }
        let (mut parameters, mut len_bytes) = (Vec::new(), 0);
        for table in tables {
            parameters.extend([len_bytes as u64, table.last().into()]);
            len_bytes += table.bytes().len().next_multiple_of(8);
        }
        let largest = context.info.capabilities.max_buffer_bytes;
        let reservation = (len_bytes as u64 <= largest).then(|| {
            context
                .memory
                .reserve_resident(len_bytes, budget, Instant::now())
        });
        let Some(reservation) = reservation.flatten() else {
            return Err(DeviceError::Declined(format!(
                "a join's tables of {len_bytes} bytes are too large for {}, which has room for {} in \
                 all; raise `--gpu-memory`",
                context.info.name,
                budget.resident_bytes.min(largest)
            )));
        };
        let write = |start: usize, words: &mut [u64]| {
            let piece: &mut [u8] = bytemuck::cast_slice_mut(words);
            for (table, place) in tables.iter().zip(parameters.chunks(2)) {
                let (bytes, at) = (table.bytes(), place[0] as usize);
                let (from, to) = (at.max(start), (at + bytes.len()).min(start + piece.len()));
                if from < to {
                    piece[from - start..to - start].copy_from_slice(&bytes[from - at..to - at]);
                }
            }
        };
        let allocation =
            context.with_workspace(budget, |w| w.upload_resident(reservation, stats, write))?;
        let uploaded = Arc::new(Tables {
            allocation,
            parameters,
            tables: tables.to_vec(),
        });
        all.push(Arc::downgrade(&uploaded));
        Ok(uploaded)
    }
}
