//! Splits CSV text into fields.
//!
//! The `csv` crate would not do: it takes no space before a quote, does not tell `""` from nothing, and accepts
//! a quote that is never closed. Separators are found 64 bytes at a time.

use std::borrow::Cow;

use memchr::{memchr, memchr2, memrchr2};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct CsvDialect {
    pub delimiter: u8,
    pub quote: Option<u8>,
    /// Within quotes, it stands before a quote or before itself. Otherwise a quote is doubled.
    pub escape: Option<u8>,
    /// Whether spaces around a field are dropped.
    pub trims: bool,
    pub comments: Comments,
}

/// The lines that are no rows, whatever they hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(super) enum Comments {
    None,
    /// Those that start with `# `. A row may start with `#`, as a colour does.
    Spaced,
    Starting(u8),
}

impl Comments {
    #[inline(always)]
    pub(super) fn has(self, line: &[u8]) -> bool {
        match self {
            Self::None => false,
            Self::Spaced => matches!(line, [b'#'] | [b'#', b' ' | b'\r' | b'\n', ..]),
            Self::Starting(byte) => line.first() == Some(&byte),
        }
    }
}

pub(super) fn next_line(bytes: &[u8], at: usize) -> usize {
    match memchr2(b'\n', b'\r', &bytes[at..]).map(|found| at + found) {
        Some(end) => end + 1 + usize::from(bytes[end..].starts_with(b"\r\n")),
        None => bytes.len(),
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct CsvField {
    pub start: u32,
    end: u32,
    pub is_quoted: bool,
    has_escapes: bool,
}

impl CsvField {
    /// Its text with any escapes.
    #[inline(always)]
    pub(super) fn raw(self, text: &str) -> &str {
        &text[self.start as usize..self.end as usize]
    }

    pub(super) fn is_empty(self) -> bool {
        self.start == self.end
    }
}

/// A field that cannot be read, and where it starts.
#[derive(Clone, Copy, Debug)]
pub(super) enum MalformedField {
    Unclosed(usize),
    AfterQuote(usize),
}

impl CsvDialect {
    #[inline(always)]
    fn is_separator(self, byte: u8) -> bool {
        (byte == self.delimiter) | (byte == b'\n') | (byte == b'\r')
    }

    fn is_padding(self, byte: u8) -> bool {
        byte == b' ' && self.delimiter != b' '
    }

    /// The quote that closes the one at `open`, and whether any between are escaped.
    #[inline]
    fn closing(self, bytes: &[u8], open: usize) -> Option<(usize, bool)> {
        let (quote, mut at, mut has_escapes) = (bytes[open], open + 1, false);
        loop {
            at += memchr2(quote, self.escape.unwrap_or(quote), bytes.get(at..)?)?;
            if bytes[at] == quote && bytes.get(at + 1) != Some(&quote) {
                return Some((at, has_escapes));
            }
            (at, has_escapes) = (at + 2, true);
        }
    }

    /// The length of the whole rows at the start of `bytes`, if there are any.
    pub(super) fn cut(self, bytes: &[u8]) -> Option<usize> {
        // The rest of that line's end may follow.
        let (bytes, mut at, mut cut) = (bytes.strip_suffix(b"\r").unwrap_or(bytes), 0, None);
        loop {
            let open = self.quote.and_then(|quote| memchr(quote, &bytes[at..]));
            let open = open.map_or(bytes.len(), |found| at + found);
            if let Some(found) = memrchr2(b'\n', b'\r', &bytes[at..open]) {
                cut = Some(at + found + 1);
            }
            let before = bytes[..open].iter().rfind(|&&byte| !self.is_padding(byte));
            at = match before.is_none_or(|&byte| self.is_separator(byte)) {
                _ if open == bytes.len() => return cut,
                false => open + 1,
                true if self.comments.has(&bytes[cut.unwrap_or(0)..]) => open + 1,
                true if let Some((close, _)) = self.closing(bytes, open) => close + 1,
                true => return cut,
            };
        }
    }

    #[inline(always)]
    pub(super) fn value(self, text: &str, field: CsvField) -> Cow<'_, str> {
        let raw = field.raw(text);
        match field.has_escapes {
            false => Cow::Borrowed(raw),
            true => Cow::Owned(self.unescape(raw)),
        }
    }

    fn unescape(self, raw: &str) -> String {
        let quote = self.quote.unwrap_or(b'"');
        let escape = self.escape.unwrap_or(quote);
        let (mut value, mut rest) = (String::with_capacity(raw.len()), raw);
        while let Some(at) = memchr2(quote, escape, rest.as_bytes()) {
            let next = rest.as_bytes().get(at + 1);
            let kept = at + usize::from(next.is_some_and(|&next| next == quote || next == escape));
            value.push_str(&rest[..at]);
            value.push_str(&rest[kept..=kept]);
            rest = &rest[kept + 1..];
        }
        value.push_str(rest);
        value
    }
}

pub(super) struct RecordSplitter<'a> {
    bytes: &'a [u8],
    dialect: CsvDialect,
    /// Where the next row starts.
    pub at: usize,
    /// The start of 64 bytes, and a bit for each separator among them that is yet to be passed.
    block: usize,
    separators: u64,
}

impl<'a> RecordSplitter<'a> {
    pub(super) fn new(text: &'a str, dialect: CsvDialect) -> Self {
        let mut records = Self {
            bytes: text.as_bytes(),
            dialect,
            at: 0,
            block: 0,
            separators: 0,
        };
        records.load(0);
        records
    }

    /// Line ends stand in for what lies past the end.
    #[inline]
    fn load(&mut self, block: usize) {
        let (rest, mut padded) = (&self.bytes[block..], [b'\n'; 64]);
        let bytes = rest.first_chunk().unwrap_or_else(|| {
            padded[..rest.len()].copy_from_slice(rest);
            &padded
        });
        let mut flags = [0_u8; 64];
        for (flag, &byte) in flags.iter_mut().zip(bytes) {
            *flag = self.dialect.is_separator(byte).into();
        }
        // The product gathers the low bits of eight bytes into its top byte.
        let gather = |bits: u64, flags: &[u8; 8]| {
            bits << 8 | u64::from_le_bytes(*flags).wrapping_mul(0x0102_0408_1020_4080) >> 56
        };
        (self.block, self.separators) = (block, flags.as_chunks().0.iter().rev().fold(0, gather));
    }

    #[inline(always)]
    fn next_separator(&mut self) -> usize {
        while self.separators == 0 {
            self.load(self.block + 64);
        }
        let at = self.block + self.separators.trailing_zeros() as usize;
        self.separators &= self.separators - 1;
        at
    }

    /// Passes over the line that the next row would start on, also after an error in it.
    pub(super) fn skip_line(&mut self) {
        self.at = next_line(self.bytes, self.at);
        self.load(self.at);
    }

    /// Passes over a comment, if one is next.
    #[inline(always)]
    pub(super) fn skip_comment(&mut self) -> bool {
        let rest = self.bytes.get(self.at..).unwrap_or_default();
        self.dialect.comments.has(rest) && {
            self.skip_line();
            true
        }
    }

    /// Fills `fields` with the next row's. Returns whether there is one. A blank line has one empty field.
    /// After an error, `fields` has those before it.
    #[inline(always)]
    pub(super) fn next(&mut self, fields: &mut Vec<CsvField>) -> Result<bool, MalformedField> {
        let (bytes, dialect, mut start) = (self.bytes, self.dialect, self.at);
        if start >= bytes.len() {
            return Ok(false);
        }
        fields.clear();
        let quote = dialect.quote.unwrap_or(b' ');
        loop {
            let mut end = self.next_separator();
            match bytes[start..end] {
                [first, ..] if (first == quote) | (first == b' ') | (bytes[end - 1] == b' ') => {
                    fields.push(self.padded_or_quoted(start, &mut end)?);
                }
                _ => fields.push(CsvField {
                    start: start as u32,
                    end: end as u32,
                    is_quoted: false,
                    has_escapes: false,
                }),
            }
            start = end + 1;
            if bytes.get(end) != Some(&dialect.delimiter) {
                if bytes.get(end..end + 2) == Some(b"\r\n") {
                    start = self.next_separator() + 1;
                }
                self.at = start;
                return Ok(true);
            }
        }
    }

    /// A field that has spaces or quotes around it. `end` is the next separator, and moves past any in quotes.
    fn padded_or_quoted(
        &mut self,
        start: usize,
        end: &mut usize,
    ) -> Result<CsvField, MalformedField> {
        let (bytes, dialect) = (self.bytes, self.dialect);
        let is_padding = |byte: &&u8| dialect.is_padding(**byte);
        let open = start + bytes[start..*end].iter().take_while(is_padding).count();
        if open == *end || Some(bytes[open]) != dialect.quote {
            let last = *end
                - bytes[open..*end]
                    .iter()
                    .rev()
                    .take_while(is_padding)
                    .count();
            let (start, end) = if dialect.trims {
                (open, last)
            } else {
                (start, *end)
            };
            return Ok(CsvField {
                start: start as u32,
                end: end as u32,
                is_quoted: false,
                has_escapes: false,
            });
        }
        let (close, has_escapes) = dialect
            .closing(bytes, open)
            .ok_or(MalformedField::Unclosed(open))?;
        while *end < close {
            *end = self.next_separator();
        }
        if !bytes[close + 1..*end].iter().all(|byte| is_padding(&byte)) {
            return Err(MalformedField::AfterQuote(open));
        }
        Ok(CsvField {
            start: open as u32 + 1,
            end: close as u32,
            is_quoted: true,
            has_escapes,
        })
    }
}
