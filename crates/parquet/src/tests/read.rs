use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow::datatypes::{Decimal32Type, Decimal64Type, Decimal128Type};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, Encoding, Type};
use parquet::file::properties::{WriterProperties, WriterVersion};
use parquet::schema::parser::parse_message_type;
use parquet::schema::types::SchemaDescriptor;

use super::*;
use crate::bits::{self, PADDING, Unpacker};
use crate::read::{ChunkPlace, ColumnReader};

fn write(array: ArrayRef, is_nullable: bool, options: ArrowWriterOptions) -> Bytes {
    let batch = RecordBatch::try_new(schema(array.data_type(), is_nullable), vec![array]).unwrap();
    let mut writer =
        ArrowWriter::try_new_with_options(Vec::new(), batch.schema(), options).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap().into()
}

fn random_file(rng: &mut Rng) -> Bytes {
    use Encoding::*;
    let (ty, is_nullable) = (rng.pick(&types()), rng.below(4) > 0);
    let rows = rng.pick(&[1, 9, 64, 700, 3000]);
    let descriptor = parquet::arrow::ArrowSchemaConverter::new().convert(&schema(&ty, is_nullable));
    let encodings: &[_] = match descriptor.unwrap().column(0).physical_type() {
        Type::INT32 | Type::INT64 => &[PLAIN, DELTA_BINARY_PACKED, BYTE_STREAM_SPLIT],
        Type::BYTE_ARRAY => &[PLAIN, DELTA_LENGTH_BYTE_ARRAY, DELTA_BYTE_ARRAY],
        Type::FIXED_LEN_BYTE_ARRAY => &[PLAIN, DELTA_BYTE_ARRAY, BYTE_STREAM_SPLIT],
        _ => &[PLAIN, BYTE_STREAM_SPLIT],
    };
    let codecs = [
        Compression::UNCOMPRESSED,
        Compression::SNAPPY,
        Compression::SNAPPY,
        Compression::ZSTD(Default::default()),
        Compression::GZIP(Default::default()),
        Compression::LZ4_RAW,
        Compression::LZ4,
    ];
    let properties = WriterProperties::builder()
        .set_writer_version(rng.pick(&[WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0]))
        .set_compression(rng.pick(&codecs))
        .set_encoding(rng.pick(encodings))
        .set_dictionary_enabled(rng.below(3) > 0)
        .set_dictionary_page_size_limit(rng.pick(&[200, 1 << 20]))
        .set_write_batch_size(rng.pick(&[17, 128]))
        .set_data_page_row_count_limit(rng.pick(&[17, 128, 1000, 20_000]))
        .set_write_page_header_statistics(rng.below(2) == 0)
        .set_statistics_truncate_length(None);
    let options = ArrowWriterOptions::new().with_properties(properties.build());
    write(column(rng, &ty, rows, is_nullable).0, is_nullable, options)
}

fn reader(file: Arc<dyn FileBytes>, footer: Arc<ParquetMetaData>, ty: &DataType) -> ColumnReader {
    let place = ChunkPlace {
        footer,
        group: 0,
        column: 0,
    };
    ColumnReader::new(file, place, ty).unwrap()
}

fn decoded(array: ArrayRef, ty: &DataType) -> ArrayRef {
    array.to_data().validate_full().unwrap();
    let wide = match array.data_type() {
        DataType::Decimal32(..) => array.as_primitive::<Decimal32Type>().unary(i128::from),
        DataType::Decimal64(..) => array
            .as_primitive::<Decimal64Type>()
            .unary::<_, Decimal128Type>(i128::from),
        DataType::Dictionary(..) => {
            let coded = array.as_any_dictionary();
            return cast(&take(coded.values(), coded.keys(), None).unwrap(), ty).unwrap();
        }
        _ => return cast(&array, ty).unwrap(),
    };
    Arc::new(wide.with_data_type(ty.clone()))
}

/// Ranges that ascend with gaps, each with some of its rows or all.
fn requests(rng: &mut Rng, rows: usize) -> Vec<(std::ops::Range<usize>, Option<Vec<u32>>)> {
    let (mut requests, mut at) = (Vec::new(), 0);
    while at < rows {
        let len = (1 + rng.below(rows))
            .min(rng.pick(&[5, 100, 4000]))
            .min(rows - at);
        let one_in = rng.pick(&[0, 0, 1, 2, 5, 40]);
        let kept =
            (one_in > 0).then(|| (0..len as u32).filter(|_| rng.below(one_in) == 0).collect());
        requests.push((at..at + len, kept));
        at += len + rng.pick(&[0, 0, 0, 3, 300]);
    }
    requests
}

#[test]
fn chosen_rows_are_those_that_the_crate_decodes() {
    for seed in 0..600 {
        let mut rng = Rng(seed);
        let file = random_file(&mut rng);
        let all = by_crate(&file).column(0).clone();
        let footer = footer(
            &file,
            rng.pick(&[PageIndexPolicy::Skip, PageIndexPolicy::Optional]),
        );
        let mut reader = reader(Arc::new(file), footer, all.data_type());
        for (rows, kept) in requests(&mut rng, all.len()) {
            let mut want = all.slice(rows.start, rows.len());
            if let Some(kept) = &kept {
                want = take(&want, &UInt32Array::from(kept.clone()), None).unwrap();
            }
            let got = reader.read(rows.clone(), kept.as_deref());
            let got = got.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            assert_eq!(
                &decoded(got, all.data_type()),
                &want,
                "seed {seed}, {rows:?}"
            );
        }
    }
}

#[test]
fn damaged_pages_give_an_error_or_valid_arrays() {
    let mut errors = 0;
    for seed in 0..250 {
        let mut rng = Rng(seed);
        let file = random_file(&mut rng);
        let (all, footer) = (
            by_crate(&file).column(0).clone(),
            footer(&file, PageIndexPolicy::Skip),
        );
        let (start, len) = footer.row_group(0).column(0).byte_range();
        for _ in 0..12 {
            let mut bytes = file.to_vec();
            let within = rng.pick(&[len, len.min(40)]) as usize;
            let any = rng.bits() as u8;
            bytes[start as usize + rng.below(within)] = rng.pick(&[0, 0x7f, 0xff, any, any]);
            let mut reader = reader(
                Arc::new(Bytes::from(bytes)),
                footer.clone(),
                all.data_type(),
            );
            let read = requests(&mut rng, all.len())
                .into_iter()
                .try_for_each(|(rows, kept)| {
                    let len = kept.as_ref().map_or(rows.len(), Vec::len);
                    let array = reader.read(rows, kept.as_deref())?;
                    array.to_data().validate_full().unwrap();
                    assert_eq!(array.len(), len, "seed {seed}");
                    std::io::Result::Ok(())
                });
            errors += usize::from(read.is_err());
        }
    }
    assert!(errors > 500, "{errors}");
}

#[test]
fn decimals_are_read_from_bytes_of_any_length() {
    for (len, digits) in [(1, 2), (3, 6), (7, 15), (8, 18), (9, 21), (16, 38)] {
        let ty = DataType::Decimal128(digits, 1);
        let array = column(&mut Rng(len), &ty, 500, true).0;
        let message = format!(
            "message m {{ optional fixed_len_byte_array({len}) c (decimal({digits}, 1)); }}"
        );
        let leaves = SchemaDescriptor::new(Arc::new(parse_message_type(&message).unwrap()));
        let file = write(
            array.clone(),
            true,
            ArrowWriterOptions::new().with_parquet_schema(leaves),
        );
        let mut reader = reader(
            Arc::new(file.clone()),
            footer(&file, PageIndexPolicy::Skip),
            &ty,
        );
        assert_eq!(&decoded(reader.read(0..500, None).unwrap(), &ty), &array);
    }
}

#[test]
fn pages_without_a_wanted_row_are_not_read() {
    struct Counted(Bytes, AtomicUsize);
    impl FileBytes for Counted {
        fn append(
            &self,
            at: u64,
            len: RangeInclusive<usize>,
            bytes: &mut Vec<u8>,
        ) -> std::io::Result<()> {
            self.1.fetch_add(*len.end(), Relaxed);
            self.0.append(at, len, bytes)
        }
    }
    let array = Arc::new(Int64Array::from_iter_values(0..500_000));
    let file = write(array, false, ArrowWriterOptions::new());
    for index in [PageIndexPolicy::Skip, PageIndexPolicy::Optional] {
        let counted = Arc::new(Counted(file.clone(), 0.into()));
        let mut reader = reader(counted.clone(), footer(&file, index), &DataType::Int64);
        let got = reader.read(100..500_000, Some(&[400_000])).unwrap();
        assert_eq!(
            &got,
            &(Arc::new(Int64Array::from(vec![400_100])) as ArrayRef)
        );
        assert!(counted.1.load(Relaxed) < file.len() / 20, "{:?}", counted.1);
    }
}

#[test]
fn values_of_every_width_unpack_as_they_were_packed() {
    for width in 0..=32 {
        let mut rng = Rng(width as u64);
        let values: Vec<u32> = (0..40)
            .map(|_| (rng.bits() & ((1 << width) - 1)) as u32)
            .collect();
        let mut bytes = Vec::new();
        bits::pack(&values[..37], width, &mut bytes);
        assert_eq!(bytes.len(), 5 * width);
        bytes.extend([0xff; PADDING]);
        let mut groups = [[std::mem::MaybeUninit::new(7); 8]; 5];
        Unpacker::new(width).unpack(&bytes, &mut groups);
        for (index, got) in groups.as_flattened()[..37].iter().enumerate() {
            // SAFETY: all were given a value.
            let got = unsafe { got.assume_init() };
            assert_eq!(
                [got, bits::get(&bytes, width, index)],
                [values[index]; 2],
                "{width}"
            );
        }
    }
}
