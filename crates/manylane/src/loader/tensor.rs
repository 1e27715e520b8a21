//! Gathers a window's rows into tensors, in memory of their own.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::buffer::MutableBuffer;
use datafusion::common::{Result, internal_datafusion_err};
use manylane_common::lock;
use manylane_engine::device_error;

use super::shuffle::ShuffleWindow;
use super::{Batch, LoaderState};

/// A window is larger than the cache, so a matrix's row is prefetched this many rows before it is copied.
const PREFETCH_ROWS: usize = 16;

/// The kind of a tensor's numbers, with their bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Element {
    /// A byte that is 0 or 1.
    Bool,
    /// An integer in two's complement.
    Signed(u8),
    /// An integer without a sign.
    Unsigned(u8),
    /// An IEEE 754 float.
    Float(u8),
}

impl Element {
    /// The size of one.
    pub fn len_bytes(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::Signed(bits) | Self::Unsigned(bits) | Self::Float(bits) => usize::from(bits / 8),
        }
    }
}

/// As NumPy names it.
impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool => f.write_str("bool"),
            Self::Signed(bits) => write!(f, "int{bits}"),
            Self::Unsigned(bits) => write!(f, "uint{bits}"),
            Self::Float(bits) => write!(f, "float{bits}"),
        }
    }
}

/// A vector, or a matrix whose rows lie one after another. Clones share its memory.
#[derive(Clone)]
pub struct Tensor {
    _owner: Arc<dyn Send + Sync>,
    address: usize,
    cuda_device: Option<usize>,
    element: Element,
    rows: usize,
    width: Option<usize>,
}

impl Tensor {
    /// Where its numbers start, at a multiple of 64 bytes. While it lives they may be read and written, since the
    /// loader does neither. On a GPU they have all arrived.
    pub fn address(&self) -> usize {
        self.address
    }

    /// The index of the CUDA device whose memory it is in, if not the host's.
    pub fn cuda_device(&self) -> Option<usize> {
        self.cuda_device
    }

    /// The kind of its numbers.
    pub fn element(&self) -> Element {
        self.element
    }

    /// The rows of its batch.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The numbers in a row, if it is a matrix.
    pub fn width(&self) -> Option<usize> {
        self.width
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Tensor({}, {}, {:?})",
            self.element, self.rows, self.width
        )
    }
}

/// For each output, the bytes of each batch.
pub(super) type BatchBuffers = Vec<Vec<MutableBuffer>>;

pub(super) fn gather(
    shared: &LoaderState,
    window: &ShuffleWindow,
    rows: Range<usize>,
) -> BatchBuffers {
    let outputs = shared.layout.outputs.iter().enumerate();
    let gathered = outputs.map(|(index, output)| {
        let chunks: Vec<&[u8]> = window
            .chunks
            .iter()
            .map(|chunk| chunk.outputs[index].as_slice())
            .collect();
        let batches = window.picks[rows.clone()].chunks(shared.batching.rows);
        // With a constant size, a row is one move and not a call.
        let batch = |picks| match output.row_bytes() {
            1 => copy_rows(&chunks, picks, 1),
            4 => copy_rows(&chunks, picks, 4),
            8 => copy_rows(&chunks, picks, 8),
            row_bytes => copy_rows(&chunks, picks, row_bytes),
        };
        batches.map(batch).collect()
    });
    gathered.collect()
}

#[inline(always)]
fn copy_rows(chunks: &[&[u8]], picks: &[(u32, u32)], row_bytes: usize) -> MutableBuffer {
    let mut rows = MutableBuffer::with_capacity(picks.len() * row_bytes);
    let row = |&(chunk, row): &(u32, u32)| {
        &chunks[chunk as usize][row as usize * row_bytes..][..row_bytes]
    };
    for (index, pick) in picks.iter().enumerate() {
        if let Some(later) = picks
            .get(index + PREFETCH_ROWS)
            .filter(|_| row_bytes > 8)
            .map(row)
        {
            prefetch(&later[0]);
            prefetch(&later[row_bytes.min(128) - 1]);
        }
        rows.extend_from_slice(row(pick));
    }
    rows
}

#[inline(always)]
fn prefetch(_byte: &u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has this instruction, and it changes no memory.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(_byte).cast());
    }
}

/// Where a tensor lies, and its bytes.
type TensorStorage = (Arc<dyn Send + Sync>, usize, usize);

fn batches(shared: &LoaderState, storages: Vec<Vec<TensorStorage>>) -> Vec<Batch> {
    let mut batches = vec![Batch::new(); storages[0].len()];
    for (output, storages) in shared.layout.outputs.iter().zip(storages) {
        for (batch, (owner, address, len_bytes)) in batches.iter_mut().zip(storages) {
            batch.push(Tensor {
                _owner: owner,
                address,
                cuda_device: shared.batching.device.0.gpu().map(|(_, index)| index),
                element: output.element,
                rows: len_bytes / output.row_bytes(),
                width: output.width,
            });
        }
    }
    batches
}

pub(super) fn on_host(shared: &LoaderState, block: BatchBuffers) -> Vec<Batch> {
    let storage = |mut bytes: MutableBuffer| -> TensorStorage {
        let (address, len_bytes) = (bytes.as_mut_ptr().expose_provenance(), bytes.len());
        (Arc::new(bytes), address, len_bytes)
    };
    let outputs = block
        .into_iter()
        .map(|each| each.into_iter().map(storage).collect());
    batches(shared, outputs.collect())
}

/// An output's batches go in one copy, and share its memory. This blocks.
pub(super) fn upload(shared: &LoaderState, block: &BatchBuffers) -> Result<Vec<Batch>> {
    let uploader = shared.uploader.as_ref();
    let mut uploader =
        lock(uploader.ok_or_else(|| internal_datafusion_err!("no device to upload to"))?);
    let storages = block.iter().map(|each| {
        let parts: Vec<&[u8]> = each.iter().map(MutableBuffer::as_slice).collect();
        let (upload, addresses) = uploader.upload(&parts).map_err(device_error)?;
        let upload = Arc::new(upload);
        let storage = |(address, part): (usize, &[u8])| -> TensorStorage {
            (upload.clone(), address, part.len())
        };
        Ok(addresses.into_iter().zip(parts).map(storage).collect())
    });
    let storages = shared.time(|work| &mut work.upload, || storages.collect::<Result<_>>())?;
    Ok(batches(shared, storages))
}
