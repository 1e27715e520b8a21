//! A set of characters.

use std::ops::RangeInclusive;

use regex_syntax::hir::{self, HirKind};

#[derive(Clone, Debug)]
pub(super) struct Class {
    ascii: u128,
    /// They ascend, and do not touch.
    ranges: Vec<RangeInclusive<char>>,
}

impl Class {
    /// The characters that `pattern` matches, in the syntax of the `regex` crate.
    pub(super) fn new(pattern: &str) -> Self {
        let ranges: Vec<_> = match regex_syntax::parse(pattern).map(hir::Hir::into_kind) {
            Ok(HirKind::Class(hir::Class::Unicode(class))) => {
                class.iter().map(|it| it.start()..=it.end()).collect()
            }
            Ok(HirKind::Literal(one)) => String::from_utf8_lossy(&one.0)
                .chars()
                .map(|c| c..=c)
                .collect(),
            _ => Vec::new(),
        };
        let members = ranges
            .iter()
            .flat_map(|range| range.clone().take_while(char::is_ascii));
        Self {
            ascii: members.map(|c| 1 << u32::from(c)).sum(),
            ranges,
        }
    }

    #[inline]
    pub(super) fn has(&self, c: char) -> bool {
        match c.is_ascii() {
            true => self.ascii >> u32::from(c) & 1 == 1,
            false => self.meets(&(c..=c)),
        }
    }

    fn meets(&self, range: &RangeInclusive<char>) -> bool {
        let before = self.ranges.partition_point(|own| own.end() < range.start());
        self.ranges
            .get(before)
            .is_some_and(|own| own.start() <= range.end())
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        other.ranges.iter().any(|range| self.meets(range))
    }

    /// The position after the character at `at`, if that is a member.
    #[inline]
    pub(super) fn pass(&self, text: &str, at: usize) -> Option<usize> {
        let c = text[at..].chars().next()?;
        self.has(c).then(|| at + c.len_utf8())
    }

    /// The position after the members from `at` on, or after the first `most` of them.
    pub(super) fn pass_run(&self, text: &str, at: usize, most: Option<usize>) -> usize {
        if most.is_none() && self.ranges == ['\0'..=char::MAX] {
            return text.len();
        }
        let ends = std::iter::successors(Some(at), |&at| self.pass(text, at));
        ends.take(most.map_or(usize::MAX, |most| most + 1))
            .last()
            .unwrap_or(at)
    }
}
