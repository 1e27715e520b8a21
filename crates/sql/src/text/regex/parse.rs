//! Parses PostgreSQL's advanced regular expressions, and prints them for the `regex` crate.
//!
//! Some syntax that PostgreSQL refuses means what it does in DuckDB: `\p{Greek}`, `\z`, named groups, and flags within a
//! pattern.

use std::fmt::Write;

use crate::text::strings::{lowercase, uppercase};

/// The deepest nesting of groups, which bounds the recursion of all that walks a pattern.
const MAX_DEPTH: usize = 50;
const MAX_COUNT: usize = 1000;

const WORD: &str = r"\p{Alphabetic}\p{Nd}_";
const SPACE: &str = r"[\s--[\x{85}\x{a0}\x{2007}\x{202f}]]";

/// Why a pattern is refused.
pub(super) type Parsed<T> = Result<T, String>;

/// Which of its possible matches a part of a pattern takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Preference {
    Longest,
    Shortest,
}

pub(super) enum Node {
    /// One character of the class at this place in [`Syntax::classes`].
    Class(usize),
    /// A condition on a position, as the `regex` crate spells it.
    Anchor(&'static str),
    Lookaround {
        is_ahead: bool,
        is_negated: bool,
        node: Box<Node>,
    },
    Sequence(Vec<Node>),
    Choice(Vec<Node>),
    /// With its number.
    Group(usize, Box<Node>),
    /// A fixed count has no preference of its own.
    Repeat {
        node: Box<Node>,
        min: usize,
        max: Option<usize>,
        preference: Option<Preference>,
    },
}

impl Node {
    pub(super) fn children(&self) -> &[Self] {
        match self {
            Self::Class(_) | Self::Anchor(_) => &[],
            Self::Sequence(nodes) | Self::Choice(nodes) => nodes,
            Self::Lookaround { node, .. } | Self::Group(_, node) | Self::Repeat { node, .. } => {
                std::slice::from_ref(node)
            }
        }
    }

    pub(super) fn has(&self, test: &impl Fn(&Self) -> bool) -> bool {
        test(self) || self.children().iter().any(|child| child.has(test))
    }

    /// That of the first part that has one.
    pub(super) fn preference(&self) -> Option<Preference> {
        match self {
            Self::Lookaround { .. } | Self::Repeat { max: Some(0), .. } => None,
            Self::Choice(_) => Some(Preference::Longest),
            Self::Repeat {
                preference: Some(own),
                ..
            } => Some(*own),
            _ => self.children().iter().find_map(Self::preference),
        }
    }
}

/// A parsed pattern.
pub(super) struct Syntax {
    pub root: Node,
    /// Each is a pattern of the `regex` crate for one character.
    pub classes: Vec<String>,
    pub groups: usize,
}

impl Syntax {
    /// The pattern for the `regex` crate, in which a lookaround always holds.
    pub(super) fn print(&self, node: &Node) -> String {
        let all = |nodes: &[Node]| {
            nodes
                .iter()
                .map(|node| self.print(node))
                .collect::<Vec<_>>()
        };
        match node {
            Node::Class(class) => self.classes[*class].clone(),
            Node::Anchor(anchor) => (*anchor).to_owned(),
            Node::Lookaround { .. } => String::new(),
            Node::Sequence(nodes) => all(nodes).concat(),
            Node::Choice(nodes) => format!("(?:{})", all(nodes).join("|")),
            Node::Group(_, node) => format!("({})", self.print(node)),
            Node::Repeat {
                node,
                min,
                max,
                preference,
            } => {
                let max = max.map(|max| max.to_string()).unwrap_or_default();
                let lazy = if *preference == Some(Preference::Shortest) {
                    "?"
                } else {
                    ""
                };
                format!("(?:{}){{{min},{max}}}{lazy}", self.print(node))
            }
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Flags {
    ignores_case: bool,
    /// Whether `.` and `[^a]` leave out a line break.
    stops_at_lines: bool,
    /// Whether `^` and `$` match at a line break.
    anchors_at_lines: bool,
    ignores_spaces: bool,
    is_literal: bool,
}

impl Flags {
    fn set(&mut self, letters: &str) -> Parsed<()> {
        for letter in letters.chars() {
            match letter {
                'i' | 'c' => self.ignores_case = letter == 'i',
                'x' | 't' => self.ignores_spaces = letter == 'x',
                'm' | 'n' | 'p' | 'w' | 's' => {
                    self.stops_at_lines = "mnp".contains(letter);
                    self.anchors_at_lines = "mnw".contains(letter);
                }
                'q' => self.is_literal = true,
                _ => {
                    return Err(format!(
                        "'{letter}' is none of its flags, c i m n p q s t w x"
                    ));
                }
            }
        }
        Ok(())
    }
}

pub(super) fn parse(pattern: &str, flags: &str) -> Parsed<Syntax> {
    let mut parser = Parser {
        rest: pattern,
        flags: Flags::default(),
        classes: Vec::new(),
        groups: 0,
        depth: 0,
        is_in_lookaround: false,
    };
    parser.flags.set(flags)?;
    if !parser.flags.is_literal && !parser.eat("***:") {
        parser.flags.is_literal = parser.eat("***=");
    }
    let root = parser.choice()?;
    match parser.rest {
        "" => Ok(Syntax {
            root,
            classes: parser.classes,
            groups: parser.groups,
        }),
        _ => Err("a ) has no (".to_owned()),
    }
}

struct Parser<'a> {
    rest: &'a str,
    flags: Flags,
    classes: Vec<String>,
    groups: usize,
    depth: usize,
    is_in_lookaround: bool,
}

/// What a backslash or an item in brackets stands for.
enum Member {
    Character(char),
    /// As the `regex` crate writes it within brackets.
    Set(String),
}

fn named_class(name: &str, ignores_case: bool) -> Parsed<&'static str> {
    Ok(match name {
        "upper" | "lower" if ignores_case => r"\p{Alphabetic}",
        "upper" => r"\p{Uppercase}\p{Lt}",
        "lower" => r"\p{Lowercase}\x{1c5}\x{1c8}\x{1cb}\x{1f2}",
        "alpha" => r"[\p{Alphabetic}\p{Nd}--0-9]",
        "alnum" => r"\p{Alphabetic}\p{Nd}",
        "word" => WORD,
        "digit" => "0-9",
        "xdigit" => "0-9A-Fa-f",
        "space" => SPACE,
        "blank" => r"\x20\t",
        "ascii" => r"\x00-\x7f",
        "cntrl" => r"\p{Cc}",
        "print" => r"[^\p{Cc}\p{Cn}\p{Zl}\p{Zp}]",
        "graph" => r"[^\p{Cc}\p{Cn}\s]\x{a0}\x{2007}\x{202f}",
        "punct" => r"[^\p{Cc}\p{Cn}\s\p{Alphabetic}\p{Nd}]\x{a0}\x{2007}\x{202f}",
        _ => return Err(format!("there is no class [:{name}:]")),
    })
}

impl<'a> Parser<'a> {
    fn eat(&mut self, prefix: &str) -> bool {
        let rest = self.rest.strip_prefix(prefix);
        rest.inspect(|rest| self.rest = rest).is_some()
    }

    fn next(&mut self) -> Parsed<char> {
        let c = self.rest.chars().next().ok_or("it ends too early")?;
        self.rest = &self.rest[c.len_utf8()..];
        Ok(c)
    }

    /// The text before `end`, which is passed too.
    fn until(&mut self, end: &str) -> Parsed<&'a str> {
        let text;
        (text, self.rest) = (self.rest.split_once(end)).ok_or(format!("a {end} is missing"))?;
        Ok(text)
    }

    /// A number of at least `least` and at most `most` digits.
    fn number(&mut self, radix: u32, least: usize, most: usize) -> Option<u32> {
        let count = self
            .rest
            .chars()
            .take(most)
            .take_while(|c| c.is_digit(radix))
            .count();
        let digits;
        (digits, self.rest) = self.rest.split_at(count);
        (count >= least).then(|| u32::from_str_radix(digits, radix).unwrap_or(u32::MAX))
    }

    fn skip_spaces(&mut self) {
        while self.flags.ignores_spaces && !self.flags.is_literal {
            self.rest = self.rest.trim_start();
            if !self.eat("#") {
                return;
            }
            self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest);
        }
    }

    fn choice(&mut self) -> Parsed<Node> {
        let mut branches = vec![self.sequence()?];
        while self.eat("|") {
            branches.push(self.sequence()?);
        }
        Ok(if branches.len() == 1 {
            branches.remove(0)
        } else {
            Node::Choice(branches)
        })
    }

    fn sequence(&mut self) -> Parsed<Node> {
        let mut nodes = Vec::new();
        loop {
            self.skip_spaces();
            let has_ended = !self.flags.is_literal && self.rest.starts_with(['|', ')']);
            if self.rest.is_empty() || has_ended {
                return Ok(if nodes.len() == 1 {
                    nodes.remove(0)
                } else {
                    Node::Sequence(nodes)
                });
            }
            if self.flags.is_literal {
                let c = self.next()?;
                nodes.push(self.member(Member::Character(c)));
            } else if let Some(anchor) = self.anchor() {
                nodes.push(Node::Anchor(anchor));
            } else if let Some(atom) = self.atom()? {
                nodes.push(self.repeated(atom)?);
            }
        }
    }

    fn anchor(&mut self) -> Option<&'static str> {
        let by_lines = self.flags.anchors_at_lines;
        let anchors = [
            ("^", if by_lines { "(?m:^)" } else { "^" }),
            ("$", if by_lines { "(?m:$)" } else { "$" }),
            (r"\A", "^"),
            (r"\Z", "$"),
            (r"\z", "$"),
            (r"\y", r"\b"),
            (r"\Y", r"\B"),
            (r"\m", r"\b{start}"),
            (r"\M", r"\b{end}"),
            ("[[:<:]]", r"\b{start}"),
            ("[[:>:]]", r"\b{end}"),
        ];
        anchors
            .into_iter()
            .find_map(|(own, anchor)| self.eat(own).then_some(anchor))
    }

    fn is_at_bound(&self) -> bool {
        matches!(self.rest.as_bytes(), [b'{', b'0'..=b'9', ..])
    }

    /// `None` for a comment or flags.
    fn atom(&mut self) -> Parsed<Option<Node>> {
        if self.rest.starts_with(['*', '+', '?']) || self.is_at_bound() {
            return Err("a quantifier has nothing to repeat".to_owned());
        }
        let member = match self.next()? {
            '(' => return self.group(),
            '[' => return self.brackets().map(Some),
            '.' if self.flags.stops_at_lines => Member::Set(r"^\n".to_owned()),
            '.' => Member::Set(r"\x00-\x{10ffff}".to_owned()),
            '\\' => self.escape()?,
            c => Member::Character(c),
        };
        Ok(Some(self.member(member)))
    }

    fn repeated(&mut self, node: Node) -> Parsed<Node> {
        self.skip_spaces();
        let (min, max, is_fixed) = if self.is_at_bound() && self.eat("{") {
            let min = self.number(10, 1, usize::MAX);
            let is_fixed = !self.eat(",");
            let max = if is_fixed {
                min
            } else {
                self.number(10, 1, usize::MAX)
            };
            let (min, max) = (min.unwrap_or(0) as usize, max.map(|max| max as usize));
            if !self.eat("}") || !(min..=MAX_COUNT).contains(&max.unwrap_or(min)) {
                return Err(format!(
                    "a count must be {{m}}, {{m,}} or {{m,n}}, up to {MAX_COUNT}"
                ));
            }
            (min, max, is_fixed)
        } else if self.eat("*") {
            (0, None, false)
        } else if self.eat("+") {
            (1, None, false)
        } else if self.eat("?") {
            (0, Some(1), false)
        } else {
            return Ok(node);
        };
        let own = if self.eat("?") {
            Preference::Shortest
        } else {
            Preference::Longest
        };
        let preference = (!is_fixed).then_some(own);
        Ok(Node::Repeat {
            node: Box::new(node),
            min,
            max,
            preference,
        })
    }

    fn group(&mut self) -> Parsed<Option<Node>> {
        let (outer_flags, was_in_lookaround) = (self.flags, self.is_in_lookaround);
        let lookaround = ["?=", "?!", "?<=", "?<!"]
            .into_iter()
            .find(|kind| self.eat(kind));
        self.is_in_lookaround |= lookaround.is_some();
        let mut captures = !self.is_in_lookaround;
        if lookaround.is_some() {
        } else if self.eat("?#") {
            return self.until(")").map(|_| None);
        } else if self.eat("?P<") || self.eat("?<") {
            self.until(">")?;
        } else if self.eat("?") {
            let letters;
            (letters, self.rest) =
                (self.rest).split_at(self.rest.find([':', ')']).ok_or("a ) is missing")?);
            self.flags.set(letters)?;
            if self.next()? == ')' {
                return if letters.is_empty() {
                    Err("(?) has no flags".to_owned())
                } else {
                    Ok(None)
                };
            }
            captures = false;
        }
        self.groups += usize::from(captures);
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(format!("its groups nest more than {MAX_DEPTH} deep"));
        }
        let (number, node) = (self.groups, Box::new(self.choice()?));
        self.until(")")?;
        self.depth -= 1;
        (self.flags, self.is_in_lookaround) = (outer_flags, was_in_lookaround);
        Ok(Some(match lookaround {
            Some(kind) => Node::Lookaround {
                is_ahead: kind.len() == 2,
                is_negated: kind.ends_with('!'),
                node,
            },
            None if captures => Node::Group(number, node),
            None => *node,
        }))
    }

    /// What follows a backslash.
    fn escape(&mut self) -> Parsed<Member> {
        let set = |members: &str, letter: char| {
            let negation = if letter.is_uppercase() { "^" } else { "" };
            Ok(Member::Set(format!("[{negation}{members}]")))
        };
        let code = match self.next()? {
            letter @ ('d' | 'D') => return set("0-9", letter),
            letter @ ('s' | 'S') => return set(SPACE, letter),
            letter @ ('w' | 'W') => return set(WORD, letter),
            letter @ ('p' | 'P') => {
                let name = if self.eat("{") {
                    self.until("}")?.to_owned()
                } else {
                    self.next()?.into()
                };
                return set(&format!(r"\p{{{name}}}"), letter);
            }
            'b' | 'B' => {
                return Err(r"\b and \B are a backspace and a backslash in PostgreSQL, and word boundaries elsewhere: write \y and \Y for those".to_owned());
            }
            '1'..='9' => return Err("it cannot have a back reference".to_owned()),
            '0' => self.number(8, 1, 2).or(Some(0)),
            'c' => Some(u32::from(self.next()?) & 31),
            'u' => self.number(16, 4, 4),
            'U' => self.number(16, 8, 8),
            'x' if self.eat("{") => u32::from_str_radix(self.until("}")?, 16).ok(),
            'x' => self.number(16, 1, usize::MAX),
            c if let Some(place) = "aefnrtv".find(c) => Some([7, 27, 12, 10, 13, 9, 11][place]),
            c if c.is_ascii_alphanumeric() => return Err(format!(r"there is no escape \{c}")),
            c => Some(c.into()),
        };
        let c = code
            .and_then(char::from_u32)
            .ok_or("an escape names no character")?;
        Ok(Member::Character(c))
    }

    /// What follows a `[`.
    fn brackets(&mut self) -> Parsed<Node> {
        let (is_negated, mut members) = (self.eat("^"), String::new());
        while members.is_empty() || !self.eat("]") {
            let first = self.item()?;
            let is_range = !self.rest.starts_with("-]") && self.eat("-");
            match (first, is_range.then(|| self.item()).transpose()?) {
                (Member::Set(set), None) => members += &set,
                (Member::Character(c), None) => members += &self.range(c, c),
                (Member::Character(first), Some(Member::Character(last))) if first <= last => {
                    members += &self.range(first, last);
                }
                _ => return Err("a range must go from a character up to another".to_owned()),
            }
        }
        Ok(self.member(Member::Set(match is_negated {
            true if self.flags.stops_at_lines => format!(r"^\n{members}"),
            true => format!("^{members}"),
            false => members,
        })))
    }

    fn item(&mut self) -> Parsed<Member> {
        if self.eat("[:") {
            let class = named_class(self.until(":]")?, self.flags.ignores_case)?;
            return Ok(Member::Set(format!("[{class}]")));
        }
        if self.eat("[.") || self.eat("[=") {
            return Err("it cannot have a collating element or an equivalence class".to_owned());
        }
        match self.next()? {
            '\\' => self.escape(),
            c => Ok(Member::Character(c)),
        }
    }

    fn range(&self, first: char, last: char) -> String {
        let mut members = format!(r"\x{{{:x}}}-\x{{{:x}}}", u32::from(first), u32::from(last));
        if self.flags.ignores_case {
            let cases = (first..=last).flat_map(|c| [lowercase(c), uppercase(c)]);
            for other in cases.filter(|other| !(first..=last).contains(other)) {
                _ = write!(members, r"\x{{{:x}}}", u32::from(other));
            }
        }
        members
    }

    fn member(&mut self, member: Member) -> Node {
        let class = match member {
            Member::Character(c) => format!("[{}]", self.range(c, c)),
            Member::Set(set) => format!("[{set}]"),
        };
        let known = self.classes.iter().position(|known| *known == class);
        Node::Class(known.unwrap_or_else(|| {
            self.classes.push(class);
            self.classes.len() - 1
        }))
    }
}
