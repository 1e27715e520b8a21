//! Lays vectors out for a device, without the numbers that no row refers to.

use std::ops::Range;

use manylane_kernel::Morsel;
use manylane_kernel::vector::{Lists, span};

/// Some rows' vectors, one after another. Neighbours that share a vector still do.
pub struct PackedLists<'a> {
    pub spans: Vec<u64>,
    /// Slices of the host's numbers, each with its place in the buffer.
    runs: Vec<(usize, &'a [u8])>,
    /// Where the numbers end in the buffer, as a multiple of 8.
    pub end_bytes: usize,
}

impl<'a> PackedLists<'a> {
    /// For numbers that are to lie from `start_bytes` on, which is a multiple of 8.
    pub fn new(parts: impl IntoIterator<Item = Lists<'a>>, start_bytes: usize) -> Self {
        let (mut spans, mut runs, mut end) = (Vec::new(), Vec::new(), start_bytes);
        for lists in parts {
            let (size, mut run) = (lists.element().len_bytes(), 0..0);
            let mut close = |run: &Range<usize>, end: usize| {
                let bytes = &lists.numbers.bytes[run.start * size..run.end * size];
                runs.push((end - bytes.len(), bytes));
            };
            for row in 0..lists.rows() {
                let range = lists.range(row);
                if !(range.is_empty() || range.end == run.end && range.start >= run.start) {
                    if range.start != run.end {
                        close(&std::mem::replace(&mut run, range.clone()), end);
                    }
                    (run.end, end) = (range.end, end + range.len() * size);
                }
                spans.push(span(end / size - range.len(), range.len()));
            }
            close(&run, end);
        }
        Self {
            spans,
            runs,
            end_bytes: end.next_multiple_of(8),
        }
    }

    /// The same for `rows` of a column that [has vectors](Morsel::has_lists).
    pub fn of(morsel: &Morsel<'a>, column: usize, rows: Range<usize>, start_bytes: usize) -> Self {
        let mut passed = 0;
        let parts = morsel.chunks.iter().map(|chunk| {
            let [from, to] =
                [rows.start, rows.end].map(|row| row.saturating_sub(passed).min(chunk.rows));
            passed += chunk.rows;
            chunk.lists(column).slice(from..to)
        });
        Self::new(parts, start_bytes)
    }

    /// Writes the numbers that fall in `words`, which lie from `start_bytes` on in the buffer.
    pub fn write_numbers(&self, start_bytes: usize, words: &mut [u64]) {
        self.runs
            .iter()
            .for_each(|&run| copy_within(run, start_bytes, words));
    }

    /// The same for a buffer that starts with the spans.
    pub fn write(&self, start_bytes: usize, words: &mut [u64]) {
        copy_within((0, bytemuck::cast_slice(&self.spans)), start_bytes, words);
        self.write_numbers(start_bytes, words);
    }
}

fn copy_within((place, bytes): (usize, &[u8]), start_bytes: usize, words: &mut [u64]) {
    let to: &mut [u8] = bytemuck::cast_slice_mut(words);
    let (start, end) = (
        place.max(start_bytes),
        (place + bytes.len()).min(start_bytes + to.len()),
    );
    if start < end {
        to[start - start_bytes..end - start_bytes]
            .copy_from_slice(&bytes[start - place..end - place]);
    }
}
