//! Just enough of SQL's syntax to colour a line, and to tell when it is complete. The real tokenizer gives no
//! byte positions, and nothing at all for text that is still being typed.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    Word,
    Number,
    Text,
    /// A name in double quotes.
    Name,
    Comment,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub kind: TokenKind,
    pub text: &'a str,
    pub start: usize,
    /// False for a quote or a comment that is not closed.
    pub is_whole: bool,
}

pub fn tokens(line: &str) -> impl Iterator<Item = Token<'_>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let rest = &line[start..];
        let until = |opening: usize, closing: &str| {
            rest[opening..]
                .find(closing)
                .map(|at| opening + at + closing.len())
        };
        let run = |is_part: fn(char) -> bool| {
            Some(rest.find(|next| !is_part(next)).unwrap_or(rest.len()))
        };
        let (kind, len) = match rest.chars().next()? {
            '\'' => (TokenKind::Text, until(1, "'")),
            '"' => (TokenKind::Name, until(1, "\"")),
            'e' | 'E' if rest[1..].starts_with('\'') => (TokenKind::Text, escaped(rest)),
            '$' if rest.starts_with("$$") => (TokenKind::Text, until(2, "$$")),
            '-' if rest.starts_with("--") => (TokenKind::Comment, run(|next| next != '\n')),
            '/' if rest.starts_with("/*") => (TokenKind::Comment, until(2, "*/")),
            '0'..='9' => (
                TokenKind::Number,
                run(|next| next.is_ascii_alphanumeric() || matches!(next, '.' | '_')),
            ),
            next if next.is_alphabetic() || next == '_' => (
                TokenKind::Word,
                run(|next| next.is_alphanumeric() || next == '_'),
            ),
            next => (TokenKind::Other, Some(next.len_utf8())),
        };
        let token = Token {
            kind,
            text: &rest[..len.unwrap_or(rest.len())],
            start,
            is_whole: len.is_some(),
        };
        start += token.text.len();
        Some(token)
    })
}

/// The length of the `E'...'` that `text` starts with.
fn escaped(text: &str) -> Option<usize> {
    let mut bytes = text.bytes().enumerate().skip(2);
    loop {
        match bytes.next()? {
            (at, b'\'') => return Some(at + 1),
            (_, b'\\') => drop(bytes.next()),
            _ => {}
        }
    }
}

/// Whether `line` ends with a statement's semicolon, or has no statement.
pub fn is_complete(line: &str) -> bool {
    let counts = |token: &Token<'_>| {
        !token.is_whole || token.kind != TokenKind::Comment && !token.text.trim().is_empty()
    };
    tokens(line)
        .filter(counts)
        .last()
        .is_none_or(|last| last.text == ";")
}
