use parquet::arrow::ArrowWriter;
use parquet::arrow::add_encoded_arrow_schema_to_metadata;
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::{WriterProperties, WriterPropertiesBuilder};
use parquet::file::statistics::Statistics;

use super::*;
use crate::write::FileWriter;

/// A file of one row group, from pieces that each have some arrays of every field.
fn write(
    schema: Arc<Schema>,
    pieces: &[Vec<Vec<ArrayRef>>],
    properties: WriterPropertiesBuilder,
) -> Bytes {
    let mut properties = properties.build();
    add_encoded_arrow_schema_to_metadata(&schema, &mut properties);
    let (mut layout, mut starter) = FileWriter::new(schema, properties).unwrap();
    let encoders = starter.start().unwrap().into_iter().enumerate();
    let fields = encoders.map(|(field, mut encoder)| {
        let mut pages = Vec::new();
        for (index, piece) in pieces.iter().enumerate() {
            let cut = starter.fields()[field].cut(&piece[field]).unwrap();
            pages.extend(
                encoder
                    .plan(cut, index + 1 == pieces.len())
                    .unwrap()
                    .encode()
                    .unwrap(),
            );
        }
        (pages, encoder.finish().unwrap())
    });
    [layout.append(fields).unwrap(), layout.finish().unwrap()]
        .concat()
        .concat()
        .into()
}

/// What the crate's writer states of `array`.
fn statistics_by_crate(array: ArrayRef) -> Statistics {
    let batch = RecordBatch::try_from_iter([("c", array)]).unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.write(&batch).unwrap();
    let file = writer.into_inner().unwrap().into();
    footer(&file, PageIndexPolicy::Skip)
        .row_group(0)
        .column(0)
        .statistics()
        .unwrap()
        .clone()
}

/// Where cutting a greatest value carries into an earlier byte, the crate keeps zeros after that.
fn trimmed(max: &[u8]) -> &[u8] {
    let zeros = max.iter().rev().take_while(|&&byte| byte == 0).count();
    &max[..max.len() - if max.len() == 64 { zeros } else { 0 }]
}

fn bounds(statistics: &Statistics) -> [Option<&[u8]>; 2] {
    [
        statistics.min_bytes_opt(),
        statistics.max_bytes_opt().map(trimmed),
    ]
}

/// Whether the crate keeps a greatest string whole, since no shorter one is greater. Ours then has no bounds.
fn is_unbounded(statistics: &Statistics) -> bool {
    statistics.max_bytes_opt().is_some_and(|max| max.len() > 64)
}

#[test]
fn the_crate_reads_the_rows_and_would_state_the_same_bounds() {
    use parquet::file::page_index::column_index::ColumnIndexMetaData as Index;
    for seed in 0..400 {
        let mut rng = Rng(seed);
        let (ty, is_nullable) = (rng.pick(&types()), rng.below(4) > 0);
        let rows = rng.pick(&[1, 9, 64, 700, 2000]);
        let (plain, coded) = column(&mut rng, &ty, rows, is_nullable);
        let (mut pieces, mut at) = (vec![vec![Vec::new()]], 0);
        while at < rows {
            let len = (1 + rng.below(rows)).min(rows - at);
            let is_coded = ty.primitive_width().is_none() && rng.below(2) == 0;
            pieces.last_mut().unwrap()[0]
                .push(if is_coded { &coded } else { &plain }.slice(at, len));
            at += len;
            pieces.extend((at < rows && rng.below(2) == 0).then(|| vec![Vec::new()]));
        }
        let codecs = [
            Compression::UNCOMPRESSED,
            Compression::SNAPPY,
            Compression::ZSTD(Default::default()),
        ];
        let properties = WriterProperties::builder()
            .set_compression(rng.pick(&codecs))
            .set_dictionary_enabled(rng.below(4) > 0)
            .set_dictionary_page_size_limit(rng.pick(&[200, 1 << 20]))
            .set_data_page_size_limit(rng.pick(&[2000, 1 << 20]))
            .set_data_page_row_count_limit(rng.pick(&[61, 500, 20_000]));
        let file = write(schema(&ty, is_nullable), &pieces, properties);
        assert_eq!(by_crate(&file).column(0), &plain, "seed {seed}");

        let footer = footer(&file, PageIndexPolicy::Optional);
        let (got, want) = (
            footer.row_group(0).column(0).statistics().unwrap(),
            statistics_by_crate(plain.clone()),
        );
        assert_eq!(
            got.null_count_opt(),
            Some(plain.null_count() as u64),
            "seed {seed}"
        );
        if !is_unbounded(&want) {
            assert_eq!(bounds(got), bounds(&want), "seed {seed}");
            assert_eq!(
                [got.min_is_exact(), got.max_is_exact()],
                [want.min_is_exact(), want.max_is_exact()],
                "seed {seed}"
            );
        }
        let pages = footer.offset_index().unwrap()[0][0].page_locations();
        let ends = pages
            .iter()
            .skip(1)
            .map(|page| page.first_row_index as usize)
            .chain([rows]);
        let index = footer
            .column_index()
            .map_or(&Index::NONE, |index| &index[0][0]);
        for (number, (page, end)) in pages.iter().zip(ends).enumerate().take(5) {
            let values = plain.slice(
                page.first_row_index as usize,
                end - page.first_row_index as usize,
            );
            let got: [Option<Vec<u8>>; 2] = match index {
                Index::INT32(it) => [it.min_value(number), it.max_value(number)]
                    .map(|it| Some(it?.to_le_bytes().into())),
                Index::INT64(it) => [it.min_value(number), it.max_value(number)]
                    .map(|it| Some(it?.to_le_bytes().into())),
                Index::FLOAT(it) => [it.min_value(number), it.max_value(number)]
                    .map(|it| Some(it?.to_le_bytes().into())),
                Index::DOUBLE(it) => [it.min_value(number), it.max_value(number)]
                    .map(|it| Some(it?.to_le_bytes().into())),
                Index::BYTE_ARRAY(it) => {
                    [it.min_value(number), it.max_value(number)].map(|it| Some(it?.into()))
                }
                _ => break,
            };
            assert_eq!(
                index.null_count(number),
                Some(values.null_count() as i64),
                "seed {seed}"
            );
            assert_eq!(
                [got[0].as_deref(), got[1].as_deref().map(trimmed)],
                bounds(&statistics_by_crate(values)),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn the_crate_writes_the_other_fields_between_ours() {
    let mut lists = ListBuilder::new(Int32Builder::new());
    lists.extend((0..5000).map(|row| (row % 7 > 0).then(|| vec![Some(row); row as usize % 3])));
    let numbers = || Arc::new(Int64Array::from_iter_values(0..5000)) as ArrayRef;
    let pair = StructArray::try_from(vec![("x", numbers()), ("y", numbers())]).unwrap();
    let batch = RecordBatch::try_from_iter([
        (
            "flag",
            Arc::new(BooleanArray::from(vec![true; 5000])) as ArrayRef,
        ),
        ("a", numbers()),
        ("pair", Arc::new(pair)),
        ("b", numbers()),
        ("c", numbers()),
        ("list", Arc::new(lists.finish())),
    ])
    .unwrap();
    let piece = |rows: RecordBatch| {
        rows.columns()
            .iter()
            .map(|column| vec![column.clone()])
            .collect()
    };
    let pieces = [piece(batch.slice(0, 1234)), piece(batch.slice(1234, 3766))];
    let properties = WriterProperties::builder().set_column_bloom_filter_enabled("c".into(), true);
    assert_eq!(
        by_crate(&write(batch.schema(), &pieces, properties)).columns(),
        batch.columns()
    );
}

#[test]
fn a_sample_decides_on_the_dictionary() {
    let mut rng = Rng(1);
    let unique: Vec<i64> = (0..240_000).map(|_| rng.bits() as i64).collect();
    let cases: [(&dyn Fn(usize) -> usize, bool); 4] = [
        (&|row| row, false),
        (&|row| row % 100_000, true),
        (&|row| row / 10, true),
        (&|_| 0, true),
    ];
    for (index, (place, has_dictionary)) in cases.into_iter().enumerate() {
        let array: ArrayRef = Arc::new(Int64Array::from_iter_values(
            (0..240_000).map(|row| unique[place(row)]),
        ));
        let pieces = [vec![vec![array.clone()]], vec![vec![array.slice(0, 1)]]];
        let file = write(
            schema(&DataType::Int64, false),
            &pieces,
            WriterProperties::builder(),
        );
        let footer = footer(&file, PageIndexPolicy::Skip);
        let mut encodings = footer.row_group(0).column(0).encodings();
        assert_eq!(
            encodings.any(|it| it == Encoding::RLE_DICTIONARY),
            has_dictionary,
            "{index}"
        );
    }
}

#[test]
fn entries_that_no_row_has_stay_out_of_the_file() {
    let entries = Arc::new(StringViewArray::from(vec![
        "a dropped secret",
        "kept",
        "zz dropped secret",
    ]));
    let array: ArrayRef = Arc::new(DictionaryArray::new(Int32Array::from(vec![1, 1]), entries));
    let file = write(
        schema(&DataType::Utf8View, true),
        &[vec![vec![array]]],
        WriterProperties::builder(),
    );
    let has = |text: &str| {
        file.windows(text.len())
            .any(|bytes| bytes == text.as_bytes())
    };
    assert!(has("kept") && !has("secret"));
}

#[test]
fn pages_are_cut_by_the_bytes_that_they_come_to_have() {
    let pages_of = |entries: Vec<String>, keys: Vec<i32>| {
        let array: ArrayRef = Arc::new(DictionaryArray::new(
            Int32Array::from(keys),
            Arc::new(StringViewArray::from(entries)),
        ));
        let properties = WriterProperties::builder()
            .set_dictionary_page_size_limit(10_000)
            .set_data_page_size_limit(10_000);
        let file = write(
            schema(&DataType::Utf8View, true),
            &[vec![vec![array.clone()]]],
            properties,
        );
        assert_eq!(
            by_crate(&file).column(0),
            &cast(&array, &DataType::Utf8View).unwrap()
        );
        let footer = footer(&file, PageIndexPolicy::Optional);
        let pages = footer.offset_index().unwrap()[0][0].page_locations().iter();
        Vec::from_iter(pages.map(|page| page.compressed_page_size))
    };
    let one_long = vec!["ok".to_owned(), "x".repeat(9000)];
    assert_eq!(
        pages_of(one_long, (0..40_000).map(|row| row % 2).collect()).len(),
        2
    );
    let long_last =
        (0..1200).map(|entry| format!("{entry}").repeat(if entry < 1100 { 1 } else { 100 }));
    let sizes = pages_of(
        long_last.collect(),
        (0..3000).map(|row| 1100 + row % 100).collect(),
    );
    assert!(
        sizes.len() > 100 && sizes.iter().all(|&len| len < 11_000),
        "{sizes:?}"
    );
}
