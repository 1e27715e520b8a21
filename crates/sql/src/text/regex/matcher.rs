//! Finds the match that PostgreSQL finds.
//!
//! Of the matches that start first, that is the longest, or the shortest if the pattern's first quantifier is lazy. Its
//! parts then divide it in the same way, from left to right. The `regex` crate instead takes the first alternative that
//! succeeds. So it finds the start, and the rest only where the two rules agree. Elsewhere each part of the pattern maps a
//! set of positions to the set that it can reach, which needs no backtracking.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::slice::from_ref;
use std::sync::LazyLock;

use regex::Regex;

use super::anchored::AnchoredPattern;
use super::class::Class;
use super::parse::{Node, Parsed, Preference, Syntax, parse};

/// The whole match and then each group, in bytes.
pub(super) type Captures = Vec<Option<Range<usize>>>;

/// Offsets in bytes, ascending.
type Positions = Vec<usize>;

/// A compiled pattern.
pub(super) struct Pattern {
    syntax: Syntax,
    regex: Regex,
    /// Whether `regex` gives PostgreSQL's match and groups.
    is_plain: bool,
    has_lookaround: bool,
    anchored: Option<AnchoredPattern>,
    classes: Vec<OnceCell<Class>>,
}

impl Pattern {
    pub(super) fn new(pattern: &str, flags: &str) -> Parsed<Self> {
        let syntax = parse(pattern, flags)?;
        let regex = Regex::new(&syntax.print(&syntax.root)).map_err(|error| {
            let message = error.to_string();
            let cause = message.lines().last().unwrap_or_default();
            cause.trim_start_matches("error: ").to_owned()
        })?;
        // Greedy runs of single characters can always be extended to the longest match.
        let is_plain = !syntax.root.has(&|node| match node {
            Node::Choice(_) | Node::Lookaround { .. } => true,
            Node::Repeat {
                node, preference, ..
            } => *preference == Some(Preference::Shortest) || !matches!(**node, Node::Class(_)),
            _ => false,
        });
        Ok(Self {
            has_lookaround: syntax
                .root
                .has(&|node| matches!(node, Node::Lookaround { .. })),
            anchored: AnchoredPattern::new(&syntax),
            classes: syntax.classes.iter().map(|_| OnceCell::new()).collect(),
            syntax,
            regex,
            is_plain,
        })
    }

    pub(super) fn groups(&self) -> usize {
        self.syntax.groups
    }

    pub(super) fn is_match(&self, text: &str) -> bool {
        match self.has_lookaround {
            true => self.find(text, 0).is_some(),
            false => self.regex.is_match(text),
        }
    }

    /// The matches from the byte `from` on. An empty one may follow directly on another.
    pub(super) fn matches<'a>(
        &'a self,
        text: &'a str,
        from: usize,
    ) -> impl Iterator<Item = Range<usize>> + 'a {
        let mut from = Some(from);
        std::iter::from_fn(move || {
            let found = self.find(text, from?)?;
            from = if found.is_empty() {
                after(text, found.end)
            } else {
                Some(found.end)
            };
            Some(found)
        })
    }

    fn find(&self, text: &str, mut from: usize) -> Option<Range<usize>> {
        let root = &self.syntax.root;
        loop {
            let first = self.regex.find_at(text, from)?.range();
            if self.is_plain {
                return Some(first);
            }
            // The shortest match ends no later than any other.
            let is_shortest = root.preference() == Some(Preference::Shortest);
            let limit = if is_shortest && !self.has_lookaround {
                first.end
            } else {
                text.len()
            };
            let ends = self.walk(text, limit, true).reach(root, vec![first.start]);
            match preferred(ends.into_iter(), root.preference()) {
                Some(end) => return Some(first.start..end),
                None => from = after(text, first.start)?,
            }
        }
    }

    /// The groups of the first match.
    pub(super) fn first_captures(&self, text: &str) -> Option<Captures> {
        let quick = self.anchored.as_ref().and_then(|it| it.captures(text));
        quick.unwrap_or_else(|| Some(self.captures(text, self.find(text, 0)?)))
    }

    /// The groups of a match.
    pub(super) fn captures(&self, text: &str, found: Range<usize>) -> Captures {
        let mut captures = vec![None; self.groups() + 1];
        if !self.is_plain {
            self.dissect(text, &self.syntax.root, found.clone(), &mut captures);
        } else if self.groups() > 0
            && let Some(groups) = self.regex.captures_at(text, found.start)
        {
            captures = groups.iter().map(|group| Some(group?.range())).collect();
        }
        captures[0] = Some(found);
        captures
    }

    fn walk<'a>(&'a self, text: &'a str, limit: usize, is_forward: bool) -> Walk<'a> {
        Walk {
            pattern: self,
            text,
            limit,
            is_forward,
        }
    }

    /// Sets the groups within `node`, which matches exactly `span`.
    fn dissect(&self, text: &str, node: &Node, span: Range<usize>, captures: &mut Captures) {
        let is_group = |node: &Node| matches!(node, Node::Group(..));
        if !node.has(&is_group) {
            return;
        }
        let (forward, backward) = (
            self.walk(text, span.end, true),
            self.walk(text, span.start, false),
        );
        let fits =
            |node, span: &Range<usize>| forward.reach(node, vec![span.start]).contains(&span.end);
        let split = |ends: Positions, starts: &Positions, preference| {
            preferred(
                ends.into_iter()
                    .filter(|end| starts.binary_search(end).is_ok()),
                preference,
            )
        };
        match node {
            Node::Group(number, inner) => {
                captures[*number] = Some(span.clone());
                self.dissect(text, inner, span, captures);
            }
            Node::Choice(branches) => {
                if let Some(branch) = branches.iter().find(|branch| fits(branch, &span)) {
                    self.dissect(text, branch, span, captures);
                }
            }
            Node::Sequence(nodes) => {
                let (mut rest, mut start) = (&nodes[..], span.start);
                while rest.iter().any(|node| node.has(&is_group)) {
                    // Neighbours without groups that have one preference choose their length together.
                    let preference = rest.iter().find_map(Node::preference);
                    let is_apart = |node: &Node| {
                        is_group(node)
                            || node.preference().is_some_and(|own| Some(own) != preference)
                    };
                    let length = rest.iter().take_while(|node| !node.has(&is_apart)).count();
                    let part;
                    (part, rest) = rest.split_at(length.max(1));
                    let (ends, starts) = (
                        forward.chain(part, vec![start]),
                        backward.chain(rest, vec![span.end]),
                    );
                    let Some(end) = split(ends, &starts, preference) else {
                        return;
                    };
                    self.dissect(text, &part[0], start..end, captures);
                    start = end;
                }
            }
            // The groups are those of the last repetition, before which the others choose their length together.
            Node::Repeat {
                node: inner,
                min: min @ 1..,
                max,
                ..
            } => {
                let ends = forward.repeat(inner, min - 1, max.map(|max| max - 1), vec![span.start]);
                if let Some(start) = split(
                    ends,
                    &backward.reach(inner, vec![span.end]),
                    node.preference(),
                ) {
                    self.dissect(text, inner, start..span.end, captures);
                }
            }
            Node::Repeat {
                node: inner, max, ..
            } if *max != Some(0) => {
                let preference = inner.preference().or(node.preference());
                let (mut last, mut left) = (span.start..span.start, *max);
                let mut starts = Vec::new();
                while last.end < span.end {
                    left = left.map(|left| left.saturating_sub(1));
                    if left.is_some() || starts.is_empty() {
                        starts = backward.repeat(inner, 0, left, vec![span.end]);
                    }
                    let mut ends = forward.reach(inner, vec![last.end]);
                    ends.retain(|&end| end > last.end);
                    let Some(end) = split(ends, &starts, preference) else {
                        return;
                    };
                    last = last.end..end;
                }
                if !last.is_empty()
                    || preference != Some(Preference::Shortest) && fits(inner, &last)
                {
                    self.dissect(text, inner, last, captures);
                }
            }
            _ => {}
        }
    }
}

/// The position after the character at `position`.
fn after(text: &str, position: usize) -> Option<usize> {
    Some(position + text[position..].chars().next()?.len_utf8())
}

fn preferred(
    mut ends: impl DoubleEndedIterator<Item = usize>,
    preference: Option<Preference>,
) -> Option<usize> {
    match preference {
        Some(Preference::Shortest) => ends.next(),
        _ => ends.next_back(),
    }
}

/// Moves through a text in one direction, no further than `limit`.
struct Walk<'a> {
    pattern: &'a Pattern,
    text: &'a str,
    limit: usize,
    is_forward: bool,
}

impl Walk<'_> {
    /// Where a match of `node` can end that starts at one of `from`.
    fn reach(&self, node: &Node, mut from: Positions) -> Positions {
        match node {
            _ if from.is_empty() => {}
            Node::Class(class) => {
                from.retain_mut(|at| self.step(*class, *at).map(|next| *at = next).is_some());
            }
            Node::Anchor(anchor) => from.retain(|&at| self.holds(anchor, at)),
            Node::Lookaround {
                is_ahead,
                is_negated,
                node,
            } => {
                let limit = if *is_ahead { self.text.len() } else { 0 };
                let around = self.pattern.walk(self.text, limit, *is_ahead);
                from.retain(|&at| around.reach(node, vec![at]).is_empty() == *is_negated);
            }
            Node::Sequence(nodes) => return self.chain(nodes, from),
            Node::Group(_, node) => return self.chain(from_ref(node), from),
            Node::Choice(branches) => {
                from = branches
                    .iter()
                    .flat_map(|branch| self.reach(branch, from.clone()))
                    .collect();
                from.sort_unstable();
                from.dedup();
            }
            Node::Repeat { node, min, max, .. } => return self.repeat(node, *min, *max, from),
        }
        from
    }

    fn chain(&self, nodes: &[Node], from: Positions) -> Positions {
        let reach = |from, node| self.reach(node, from);
        match self.is_forward {
            true => nodes.iter().fold(from, reach),
            false => nodes.iter().rfold(from, reach),
        }
    }

    fn repeat(&self, node: &Node, min: usize, max: Option<usize>, from: Positions) -> Positions {
        let mut frontier = (0..min).fold(from, |from, _| self.reach(node, from));
        if let (Node::Class(class), None) = (node, max) {
            return self.run(*class, frontier);
        }
        let mut reached: BTreeSet<usize> = frontier.iter().copied().collect();
        for _ in min..max.unwrap_or(usize::MAX) {
            frontier = self.reach(node, frontier);
            frontier.retain(|&at| reached.insert(at));
            if frontier.is_empty() {
                break;
            }
        }
        reached.into_iter().collect()
    }

    /// Repeats a class without limit, and reads each character once.
    fn run(&self, class: usize, mut from: Positions) -> Positions {
        let mut reached = Positions::new();
        if !self.is_forward {
            from.reverse();
        }
        for start in from {
            let is_beyond = |&last: &usize| start != last && (start > last) == self.is_forward;
            if reached.last().is_none_or(is_beyond) {
                reached.extend(std::iter::successors(Some(start), |&at| {
                    self.step(class, at)
                }));
            }
        }
        if !self.is_forward {
            reached.reverse();
        }
        reached
    }

    /// The position beyond the next character, if that is in the class.
    fn step(&self, class: usize, at: usize) -> Option<usize> {
        let (c, next) = match self.is_forward {
            true => (self.text.get(at..self.limit)?.chars().next()).map(|c| (c, at + c.len_utf8())),
            false => {
                (self.text.get(self.limit..at)?.chars().next_back()).map(|c| (c, at - c.len_utf8()))
            }
        }?;
        let compile = || Class::new(&self.pattern.syntax.classes[class]);
        self.pattern.classes[class]
            .get_or_init(compile)
            .has(c)
            .then_some(next)
    }

    fn holds(&self, anchor: &str, at: usize) -> bool {
        static WORD: LazyLock<Class> = LazyLock::new(|| Class::new(r"\w"));
        let (before, next) = (
            self.text[..at].chars().next_back(),
            self.text[at..].chars().next(),
        );
        let is_word = |c: Option<char>| c.is_some_and(|c| WORD.has(c));
        match anchor {
            "^" => before.is_none(),
            "$" => next.is_none(),
            "(?m:^)" => before.is_none_or(|c| c == '\n'),
            "(?m:$)" => next.is_none_or(|c| c == '\n'),
            r"\b{start}" => !is_word(before) && is_word(next),
            r"\b{end}" => is_word(before) && !is_word(next),
            _ => (is_word(before) != is_word(next)) == (anchor == r"\b"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backtracking_finds_the_same_groups_wherever_it_is_used() {
        let parts = [
            "a",
            "b",
            "é",
            "a?",
            "b*",
            ".*",
            "[^b]+",
            "[ab]{1,2}",
            "(?:ab)?",
            "(?:ba)?",
            "a{2}",
            "$",
        ];
        let mut seed = 1_u64;
        let mut below = |bound: usize| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (seed >> 33) as usize % bound
        };
        let (mut used, mut matched) = (0, 0);
        for _ in 0..1500 {
            let mut source = "^".to_owned();
            for _ in 0..1 + below(3) {
                let part: String = (0..1 + below(3))
                    .map(|_| parts[below(parts.len())])
                    .collect();
                source += &if below(2) == 0 {
                    format!("({part})")
                } else {
                    part
                };
            }
            source += ["", "$"][below(2)];
            let mut pattern = Pattern::new(&source, "").unwrap();
            let Some(anchored) = pattern.anchored.take() else {
                continue;
            };
            (pattern.is_plain, used) = (false, used + 1);
            for _ in 0..30 {
                let text: String = (0..below(7))
                    .map(|_| ['a', 'a', 'b', 'b', 'é'][below(5)])
                    .collect();
                let want = pattern.first_captures(&text);
                matched += usize::from(want.is_some());
                assert_eq!(anchored.captures(&text), Some(want), "{source} on {text}");
            }
        }
        assert!(used > 400 && matched > 2000, "{used}, {matched}");
    }

    #[test]
    fn backtracking_gives_up_where_it_would_take_long() {
        let pattern = Pattern::new("^(.*)(.*)(.*)(.*)b$", "").unwrap();
        let text = "a".repeat(5000);
        assert_eq!(pattern.anchored.as_ref().unwrap().captures(&text), None);
        assert_eq!(pattern.first_captures(&text), None);
    }
}
