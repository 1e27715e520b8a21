//! Quick tests of the crate's interface on plain DataFusion. The behaviour tests of `manylane` go deeper.

use std::fs;
use std::path::Path;

use datafusion::common::Result;
use datafusion::physical_plan::collect;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::{DFParser, Statement};
use manylane_common::join;
use manylane_common::types::sql_type;

use super::*;

/// The types of the table at `path`, and its rows as CSV.
async fn read(path: &Path) -> Result<(String, String)> {
    let context = SessionContext::new();
    FileCatalog::enable(&context);
    let sql = format!("SELECT * FROM '{}' ORDER BY id", path.display());
    let table = context.sql(&sql).await?;
    let fields = table.schema().fields().iter();
    let types = join(fields.map(|field| sql_type(field.data_type())), ", ");
    let mut rows = String::new();
    for batch in table.collect().await? {
        rows += &CsvWriter::default().write(&batch, false)?;
    }
    Ok((types, rows))
}

/// Takes a `COPY` of `query` through all its steps.
async fn copy(query: &str, target: &Path, options: &str) -> Result<()> {
    let context = SessionContext::new();
    let files = FileCatalog::enable(&context);
    let state = context.state();
    let sql = format!("COPY ({query}) TO '{}' {options}", target.display());
    let Some(Statement::CopyTo(mut statement)) = DFParser::parse_sql(&sql)?.pop_front() else {
        panic!("{sql} is no COPY");
    };
    let mut job = CopyJob::take(&mut statement)?;
    let mut plan = state
        .statement_to_plan(Statement::CopyTo(statement))
        .await?;
    job.stage(&mut plan, &state).await?;
    let plan = job.replace_sink(state.create_physical_plan(&plan).await?)?;
    job.write(collect(plan, state.task_ctx())).await?;
    job.publish(&files, &state).await
}

#[tokio::test]
async fn the_dialect_and_types_of_a_csv_file_are_inferred() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("prices.csv");
    fs::write(&path, "id;price;day\n1;1,5;31.01.2024\n2;2,25;01.02.2024\n")?;
    let (types, rows) = read(&path).await?;
    assert_eq!(types, "BIGINT, DOUBLE, DATE");
    assert_eq!(rows, "1,1.5,2024-01-31\n2,2.25,2024-02-01\n");
    Ok(())
}

#[tokio::test]
async fn an_error_names_the_file_and_the_line() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("short.csv");
    fs::write(&path, "id,n\n1,2\n3,4\n5\n6,7\n")?;
    let error = read(&path).await.unwrap_err().to_string();
    assert!(error.contains("short.csv"), "{error}");
    assert!(error.contains("line 4 ends before column n"), "{error}");
    Ok(())
}

#[tokio::test]
async fn a_copy_replaces_its_target_only_if_it_succeeds() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("out.csv");
    fs::write(&path, "old")?;
    let failing = "SELECT 1 / value AS id FROM range(3)";
    let error = copy(failing, &path, "").await.unwrap_err().to_string();
    assert!(error.contains("Divide by zero"), "{error}");
    assert_eq!(fs::read_to_string(&path)?, "old");
    copy("SELECT 1 AS id, '' AS note", &path, "").await?;
    assert_eq!(fs::read_to_string(&path)?, "id,note\n1,\"\"\n");
    Ok(())
}

#[tokio::test]
async fn a_partitioned_copy_reads_back_with_its_keys() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("out");
    let query = "SELECT * FROM (VALUES (1, 'a'), (2, NULL), (3, 'a=b'), (4, 'a%3Db')) AS t(id, k)";
    copy(query, &path, "STORED AS parquet PARTITIONED BY (k)").await?;
    assert!(path.join("k=__HIVE_DEFAULT_PARTITION__").is_dir());
    assert!(path.join("k=a%3Db").is_dir());
    assert_eq!(read(&path).await?.1, "1,a\n2,\n3,a=b\n4,a%3Db\n");
    let (query, options) = (
        r#"SELECT 1 AS id, 2 AS "a=b""#,
        r#"STORED AS csv PARTITIONED BY ("a=b")"#,
    );
    let error = copy(query, &folder.path().join("other"), options)
        .await
        .unwrap_err();
    assert!(error.to_string().contains("has = in its name"), "{error}");
    Ok(())
}

#[test]
fn access_ends_at_the_allowed_folder() -> Result<()> {
    let root = tempfile::tempdir()?;
    let allowed = root.path().join("allowed");
    fs::create_dir(&allowed)?;
    let name = |rest: &str| format!("{}{rest}", allowed.display());
    assert!(Access::default().check(&name("/a.csv")).is_err());
    let access = Access::default().with_folder(&allowed)?;
    assert!(access.check(&name("/a.csv")).is_ok());
    assert!(access.check(&name("/../a.csv")).is_err());
    assert!(access.check(&name("-too/a.csv")).is_err());
    assert!(access.check_target(&name("/a.csv")).is_ok());
    // Its staging would lie outside.
    assert!(access.check_target(&name("")).is_err());
    Ok(())
}

#[test]
fn access_ends_at_the_allowed_url() -> Result<()> {
    let access = Access::default().with_url("s3://bucket/data")?;
    assert!(access.check("s3://bucket/data/a.csv").is_ok());
    assert!(access.check("s3://bucket/database/a.csv").is_err());
    assert!(access.check("s3://other/data/a.csv").is_err());
    Ok(())
}
