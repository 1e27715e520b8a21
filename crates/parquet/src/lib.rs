//! Decoders and encoders for flat Parquet columns. The parquet crate keeps footers, nested columns and rare types.
//!
//! | Module | Job |
//! |---|---|
//! | [`read`] | Decodes chosen rows of a column chunk, and reads only the pages that have them |
//! | [`write`] | Encodes a column chunk in pieces, most of whose work any thread can do |
//! | [`header`], [`thrift`] | Page headers, and what one may state |
//! | `codec`, `snappy` | Compression |
//! | `hybrid`, `bits` | The mix of runs and bit-packing that levels and dictionary codes are stored in |
//!
//! This crate is a layer of `manylane`, whose users should use only that one.

mod bits;
mod codec;
mod error;
pub mod header;
mod hybrid;
pub mod read;
mod snappy;
#[cfg(test)]
mod tests;
pub mod thrift;
pub mod write;
