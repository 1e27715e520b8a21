//! Encodes a file whose row groups come in pieces.
//!
//! The piece of a field goes through three steps, of which only the second waits for the piece before it:
//!
//! 1. [`FieldFormat::cut`] makes the values of its pages.
//! 2. [`FieldEncoder::plan`] gives them their dictionary codes. A sample of the first piece decides whether there are any.
//! 3. [`PlannedPiece::encode`] packs, measures and compresses them.
//!
//! So even one column keeps many threads busy, and the bytes do not depend on which does what. A nested field, a rare
//! type or a rare property is left to the parquet crate, which does all its work in the second step.
//!
//! | Module | Job |
//! |---|---|
//! | `values` | Arrays as the values of pages |
//! | `column`, `dictionary`, `bounds` | Pages, their codes and their statistics |
//! | `splice` | Puts chunks into the file without a copy |

mod bounds;
mod column;
mod dictionary;
mod splice;
mod values;

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{FieldRef, SchemaRef};
use bytes::Bytes;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{
    ArrowColumnChunk, ArrowColumnWriter, ArrowLeafColumn, ArrowRowGroupWriterFactory,
    ArrowWriterOptions, compute_leaves,
};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::ColumnDescPtr;

pub use column::EncodedPage;
use column::{ChunkState, ColumnFormat, PlannedPage};
use splice::{Placeholder, SplicedOutput};
use values::PageValues;

/// How one field of the schema is written.
#[derive(Debug)]
pub struct FieldFormat {
    field: FieldRef,
    /// Absent if the parquet crate writes it.
    own: Option<ColumnFormat>,
    leaves: usize,
}

/// A piece of a field, after the first step.
#[derive(Default)]
pub struct CutPiece {
    pages: Vec<PageValues>,
    /// For the parquet crate: each array's leaves.
    leaves: Vec<Vec<ArrowLeafColumn>>,
}

/// The same after the second.
pub struct PlannedPiece(Arc<FieldFormat>, Vec<PlannedPage>);

/// A field of one row group, for the second step.
pub struct FieldEncoder {
    format: Arc<FieldFormat>,
    state: ChunkState,
    writers: Vec<ArrowColumnWriter>,
}

/// What a field has beside its data pages, once its row group has ended.
pub struct FieldEnd {
    dictionary: Option<EncodedPage>,
    chunks: Vec<ArrowColumnChunk>,
}

enum Chunk {
    Own(Vec<Bytes>, ColumnCloseResult),
    Foreign(ArrowColumnChunk),
}

impl FieldFormat {
    /// The field.
    pub fn field(&self) -> &FieldRef {
        &self.field
    }

    /// Whether its strings may come as a dictionary array, and its decimals as their integers in fewer bits.
    pub fn takes_encoded(&self) -> bool {
        self.own.is_some()
    }

    /// The first step.
    pub fn cut(&self, arrays: &[ArrayRef]) -> Result<CutPiece> {
        let mut piece = CutPiece::default();
        match &self.own {
            Some(own) => piece.pages = own.cut(arrays)?,
            None => {
                let leaves = arrays
                    .iter()
                    .map(|array| compute_leaves(&self.field, array));
                piece.leaves = leaves.collect::<Result<_>>()?;
            }
        }
        Ok(piece)
    }
}

impl FieldEncoder {
    /// The second step. `is_last` says that the row group ends with `piece`.
    pub fn plan(&mut self, piece: CutPiece, is_last: bool) -> Result<PlannedPiece> {
        for leaves in &piece.leaves {
            (self.writers.iter_mut().zip(leaves))
                .try_for_each(|(writer, leaf)| writer.write(leaf))?;
        }
        let pages =
            (self.format.own.as_ref()).map(|own| own.plan(&mut self.state, piece.pages, is_last));
        Ok(PlannedPiece(self.format.clone(), pages.unwrap_or_default()))
    }

    /// The memory that the parquet crate holds for it.
    pub fn foreign_bytes(&self) -> usize {
        self.writers
            .iter()
            .map(ArrowColumnWriter::memory_size)
            .sum()
    }

    /// Ends the row group.
    pub fn finish(self) -> Result<FieldEnd> {
        let dictionary = self
            .format
            .own
            .as_ref()
            .map(|own| own.encode_dictionary(self.state));
        let chunks = self.writers.into_iter().map(ArrowColumnWriter::close);
        Ok(FieldEnd {
            dictionary: dictionary.transpose()?.flatten(),
            chunks: chunks.collect::<Result<_>>()?,
        })
    }
}

impl PlannedPiece {
    /// Takes its last pages, as a piece for another thread, unless it has only a few.
    pub fn split_off(&mut self) -> Option<Self> {
        const PAGES: usize = 2;
        let kept = self.1.len().checked_sub(PAGES).filter(|&kept| kept > 0)?;
        Some(Self(self.0.clone(), self.1.split_off(kept)))
    }

    /// The third step.
    pub fn encode(self) -> Result<Vec<EncodedPage>> {
        let mut pages = Vec::new();
        if let Some(own) = &self.0.own {
            self.1
                .into_iter()
                .try_for_each(|page| own.encode(page, &mut pages))?;
        }
        Ok(pages)
    }
}

/// Starts the row groups of a file.
pub struct GroupStarter {
    fields: Vec<Arc<FieldFormat>>,
    factory: ArrowRowGroupWriterFactory,
    started: usize,
}

impl GroupStarter {
    /// Those of the schema.
    pub fn fields(&self) -> &[Arc<FieldFormat>] {
        &self.fields
    }

    /// An encoder for each field of the next row group.
    pub fn start(&mut self) -> Result<Vec<FieldEncoder>> {
        let mut writers = match self.fields.iter().all(|field| field.own.is_some()) {
            true => Vec::new().into_iter(),
            false => self
                .factory
                .create_column_writers(self.started)?
                .into_iter(),
        };
        self.started += 1;
        let encoder = |format: &Arc<FieldFormat>| FieldEncoder {
            format: format.clone(),
            state: ChunkState::default(),
            writers: (writers.by_ref().take(format.leaves))
                .filter(|_| format.own.is_none())
                .collect(),
        };
        Ok(self.fields.iter().map(encoder).collect())
    }
}

/// Lays out a file, and gives its bytes to the caller to store.
pub struct FileWriter {
    file: SerializedFileWriter<SplicedOutput>,
    fields: Vec<Arc<FieldFormat>>,
}

impl FileWriter {
    /// The footer has `schema` in Arrow's form only if `properties` do.
    pub fn new(schema: SchemaRef, properties: WriterProperties) -> Result<(Self, GroupStarter)> {
        let options = ArrowWriterOptions::new()
            .with_properties(properties)
            .with_skip_arrow_metadata(true);
        let writer =
            ArrowWriter::try_new_with_options(SplicedOutput::default(), schema.clone(), options)?;
        let (file, factory) = writer.into_serialized_writer()?;
        let columns = file.schema_descr();
        let mut leaves = vec![Vec::new(); schema.fields().len()];
        for (leaf, column) in columns.columns().iter().enumerate() {
            leaves[columns.get_column_root_idx(leaf)].push(column.clone());
        }
        let format = |(field, leaves): (&FieldRef, Vec<_>)| {
            let own = |column: &ColumnDescPtr| {
                ColumnFormat::new(column.clone(), field.data_type(), file.properties())
            };
            Arc::new(FieldFormat {
                field: field.clone(),
                own: leaves.first().and_then(own),
                leaves: leaves.len(),
            })
        };
        let fields: Vec<_> = schema.fields().iter().zip(leaves).map(format).collect();
        let starter = GroupStarter {
            fields: fields.clone(),
            factory,
            started: 0,
        };
        Ok((Self { file, fields }, starter))
    }

    /// Adds a row group, from the pages and the end of each field. Returns the next bytes of the file.
    pub fn append(
        &mut self,
        fields: impl Iterator<Item = (Vec<EncodedPage>, FieldEnd)>,
    ) -> Result<Vec<Bytes>> {
        let mut chunks = Vec::new();
        for (format, (pages, end)) in self.fields.iter().zip(fields) {
            chunks.extend(end.chunks.into_iter().map(Chunk::Foreign));
            if let Some(own) = &format.own {
                let (pages, closed) = own.close(end.dictionary, pages)?;
                chunks.push(Chunk::Own(pages, closed));
            }
        }
        let mut at = self.file.bytes_written();
        for chunk in &mut chunks {
            let start = at;
            match chunk {
                Chunk::Foreign(chunk) => at += chunk.close().metadata.compressed_size() as usize,
                Chunk::Own(pages, closed) => {
                    at += closed.bytes_written as usize;
                    self.file
                        .inner_mut()
                        .expect(start..at, std::mem::take(pages));
                }
            }
        }
        let mut group = self.file.next_row_group()?;
        for chunk in chunks {
            match chunk {
                Chunk::Foreign(chunk) => chunk.append_to_row_group(&mut group)?,
                Chunk::Own(_, closed) => group.append_column(&Placeholder, closed)?,
            }
        }
        group.close()?;
        self.file.flush()?;
        Ok(self.file.inner_mut().take())
    }

    /// The rest of the file.
    pub fn finish(self) -> Result<Vec<Bytes>> {
        Ok(self.file.into_inner()?.take())
    }
}
