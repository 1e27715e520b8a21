//! CSV cannot say that `1.50` is text, or that `,,` is a row of NULLs and not a spreadsheet's unused row. `COPY` says it with
//! quotes that change nothing for other readers, in a pattern that other writers do not use.
//!
//! - **Several columns.** In a *marked* header, some name is in quotes that it does not need, and another is bare. The file's
//!   rows without values are NULLs, and a quoted cell under a quoted name is text, as is one under the only bare name.
//! - **One column.** Either the name or the cells have such quotes, but not both. Blank lines are NULLs, and quoted cells
//!   under a bare name are text.

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use manylane_common::types::is_text;
use serde::{Deserialize, Serialize};

use crate::formats::cells::observed::ObservedTypes;

/// The rows that decide the marks. With the header, they are those that a reader looks at first.
pub(crate) const SAMPLE_ROWS: usize = super::sample::SAMPLE_ROWS - 1;

/// Whether some writer might quote `text` only for what it holds.
pub(super) fn may_need_quotes(text: &str) -> bool {
    text.is_empty()
        || text.starts_with([' ', '#', '\''])
        || text.ends_with(' ')
        || text.contains([',', ';', '\t', '|', '"', '\n', '\r'])
}

/// SQLite quotes any other name.
fn is_plain(name: &str) -> bool {
    !may_need_quotes(name)
        && name
            .bytes()
            .all(|byte| byte.is_ascii_graphic() && byte != b'\'')
}

/// Python's `QUOTE_NONNUMERIC` leaves a number bare among quoted names.
fn is_word(text: &str) -> bool {
    let observed = ObservedTypes::of(text, text.as_bytes(), &Default::default());
    observed.has(ObservedTypes::TEXT | ObservedTypes::CODE)
        && !observed.has(ObservedTypes::LOOKALIKE)
}

/// What a file's marks say.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Marks {
    pub has_null_rows: bool,
    /// The columns whose quoted cells are text. It may be shorter than a row.
    text_columns: Vec<bool>,
    /// Whether the quoted names are such as SQLite quotes too. Then only the quotes that it would not put around a cell count.
    is_doubtful: bool,
}

impl Marks {
    /// Whether `cell`, which is in quotes, is text whatever it looks like.
    #[inline]
    pub(super) fn is_text(&self, column: usize, cell: &str) -> bool {
        self.text_columns.get(column) == Some(&true) && (!self.is_doubtful || is_plain(cell))
    }

    /// `header` and the `cells` of the first rows come with whether they are quoted.
    pub(super) fn read<'a>(
        header: &[(&str, bool)],
        mut cells: impl Iterator<Item = (&'a str, bool)>,
    ) -> Self {
        let is_needless = |(text, is_quoted): (&str, bool)| is_quoted && !may_need_quotes(text);
        if let [(name, is_quoted)] = *header {
            let has_quoted_cells = cells.any(is_needless);
            return Self {
                has_null_rows: match has_quoted_cells {
                    true => !is_quoted,
                    false => is_needless((name, is_quoted)),
                },
                text_columns: vec![has_quoted_cells && !is_quoted],
                is_doubtful: false,
            };
        }
        let bare = (header.iter().filter(|(_, is_quoted)| !is_quoted)).map(|(name, _)| *name);
        let is_mixed = bare.clone().any(|name| !name.is_empty() && is_word(name));
        let is_marked = is_mixed && header.iter().copied().any(is_needless);
        let is_one_bare = bare.count() == 1;
        Self {
            has_null_rows: is_marked,
            is_doubtful: !header
                .iter()
                .any(|&(name, is_quoted)| is_quoted && is_plain(name)),
            text_columns: Vec::from_iter(
                (header.iter()).map(|(_, is_quoted)| is_marked && (*is_quoted || is_one_bare)),
            ),
        }
    }
}

/// The quotes that a writer adds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ExtraQuotes {
    /// The places of names in the header, and of the columns whose cells all get them.
    pub names: Vec<usize>,
    pub columns: Vec<usize>,
}

impl ExtraQuotes {
    /// For a file that starts with the rows `first`. With `must_mark`, the header is marked even if no text asks for it.
    pub(crate) fn choose(first: &RecordBatch, must_mark: bool) -> Result<Self> {
        let (mut columns, mut can_show_quotes) = (Vec::new(), false);
        for (place, column) in first.columns().iter().enumerate() {
            if is_text(column.data_type()) {
                let column = cast(column, &DataType::Utf8View)?;
                let cells = column.as_string_view().iter().flatten();
                can_show_quotes |= column
                    .as_string_view()
                    .iter()
                    .flatten()
                    .any(|it| !may_need_quotes(it));
                let mut cells = cells.filter(|cell| !cell.is_empty()).peekable();
                let may_be_typed = cells.peek().is_some() || first.num_rows() == SAMPLE_ROWS;
                columns.extend((may_be_typed && !cells.any(is_word)).then_some(place));
            }
        }
        let all = Vec::from_iter(first.schema_ref().fields().iter().map(|it| &**it.name()));
        let mut names = columns.clone();
        if let [_] = all[..] {
            columns.retain(|_| can_show_quotes);
            names = Vec::from_iter((must_mark && columns.is_empty()).then_some(0));
        } else if must_mark || !columns.is_empty() {
            let needless = || (0..all.len()).filter(|&place| !may_need_quotes(all[place]));
            let plain = || needless().filter(|&place| is_plain(all[place]));
            let quoted = (plain().find(|place| columns.contains(place)))
                .or(plain().next().or(needless().next()));
            let words = || needless().filter(|&place| Some(place) != quoted && is_word(all[place]));
            let bare = (words().find(|place| !columns.contains(place))).or(words().next());
            names.extend(quoted);
            names.retain(|&place| Some(place) != bare);
        }
        Ok(Self { names, columns })
    }
}
