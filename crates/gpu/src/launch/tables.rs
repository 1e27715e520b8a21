//! A kernel's tables on the device. Runners that were given the same ones share one copy.

use std::sync::{Arc, Mutex, Weak};

use manylane_kernel::{DeviceError, RunStats, Table};

use super::workspace::{Slot, Workspace};
use crate::driver::{Driver, Result};
use crate::{DeviceInfo, lock};

pub struct Resident<D: Driver> {
    pub buffer: D::Buffer,
    /// For each table, where it begins in the buffer and its last position.
    pub parameters: Vec<u64>,
    tables: Vec<Table>,
}

/// The tables that some runner of a program holds.
pub struct Residents<D: Driver>(Mutex<Vec<Weak<Resident<D>>>>);

impl<D: Driver> Residents<D> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// `tables` on the device, uploaded through `workspace` unless they are there already.
    pub fn get(
        &self,
        tables: &[Table],
        info: &DeviceInfo,
        workspace: &mut Workspace<D>,
        stats: &mut RunStats,
    ) -> Result<Arc<Resident<D>>> {
        let mut residents = lock(&self.0);
        residents.retain(|resident| resident.strong_count() > 0);
        let is_same =
            |known: &Arc<Resident<D>>| known.tables.iter().zip(tables).all(|(a, b)| a.is(b));
        if let Some(resident) = residents.iter().filter_map(Weak::upgrade).find(is_same) {
            return Ok(resident);
        }
        let (mut parameters, mut len_bytes) = (Vec::new(), 0);
        for table in tables {
            parameters.extend([len_bytes as u64, table.last().into()]);
            len_bytes += table.bytes().len().next_multiple_of(8);
        }
        if len_bytes as u64 > info.capabilities.max_buffer_bytes {
            return Err(DeviceError::Declined(format!(
                "a join's tables of {len_bytes} bytes are too large for {}; use `--device cpu`, or \
                 add `cpu` to the list of devices",
                info.name
            )));
        }
        workspace.upload(Slot::In, len_bytes, stats, |words| {
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(words);
            for (table, place) in tables.iter().zip(parameters.chunks(2)) {
                bytes[place[0] as usize..][..table.bytes().len()].copy_from_slice(table.bytes());
            }
        })?;
        let resident = Arc::new(Resident {
            buffer: workspace.detach(Slot::In),
            parameters,
            tables: tables.to_vec(),
        });
        residents.push(Arc::downgrade(&resident));
        Ok(resident)
    }
}
