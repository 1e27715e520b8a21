//! Corrections of DataFusion's faults that belong to no area of `corrections`.
//!
//! Each module has a test that shows its fault on plain DataFusion, and so fails once the module can go.
//!
//! | Module | Fault |
//! |---|---|
//! | `inner_values` | A `VALUES` within an `INSERT` takes the types of the table |
//! | `parameter_casts` | `EXECUTE` converts its arguments by other rules than `CAST` |

pub(crate) mod inner_values;
pub(crate) mod parameter_casts;

#[cfg(test)]
pub(crate) mod testing {
    use datafusion::arrow::util::display::array_value_to_string;
    use datafusion::common::Result;
    use datafusion::prelude::SessionContext;

    /// The values in the first row that `sql` gives, with spaces between them.
    pub(crate) async fn first_row(context: &SessionContext, sql: &str) -> Result<String> {
        let batches = context.sql(sql).await?.collect().await?;
        let batch = batches.iter().find(|batch| batch.num_rows() > 0);
        let columns = batch.into_iter().flat_map(|batch| batch.columns());
        let values = columns.map(|column| array_value_to_string(column, 0));
        Ok(values.collect::<Result<Vec<_>, _>>()?.join(" "))
    }
}
