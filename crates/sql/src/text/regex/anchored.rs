//! Matches a pattern that starts with `^` and is a plain sequence, as most are that take a field out of a line.
//!
//! Backtracking finds its groups in a tenth of the time that the `regex` crate needs. It takes the longest choice of each
//! quantifier in turn. PostgreSQL does so for each group, and for each stretch between groups. The two agree if each such
//! part has at most one real choice, after which its length is fixed, and if the whole match has only one possible end.

use super::class::Class;
use super::matcher::Captures;
use super::parse::{Node, Preference, Syntax};

/// The steps for each byte of the text, after which the pattern is left to matchers that never go back.
const STEPS_PER_BYTE: usize = 4;

/// Each choice is a level of recursion.
const MAX_STEPS: usize = 256;

enum Step {
    /// A character of each of these classes.
    Characters(Vec<Class>),
    Optional(Vec<Class>),
    Run(Class, usize, Option<usize>),
    /// The start or the end of a group.
    Open(usize),
    Close(usize),
    End,
}

pub(super) struct AnchoredPattern {
    steps: Vec<Step>,
    groups: usize,
}

/// The classes of `node`, if it is a fixed string of them.
fn characters(node: &Node, syntax: &Syntax) -> Option<Vec<Class>> {
    match node {
        Node::Class(class) => Some(vec![Class::new(&syntax.classes[*class])]),
        Node::Sequence(nodes) => {
            let each = nodes.iter().map(|node| characters(node, syntax));
            Some(each.collect::<Option<Vec<_>>>()?.concat())
        }
        _ => None,
    }
}

fn flatten(nodes: &[Node], syntax: &Syntax, steps: &mut Vec<Step>) -> Option<()> {
    for node in nodes {
        match (node, steps.last_mut()) {
            (Node::Class(_), Some(Step::Characters(last))) => {
                last.extend(characters(node, syntax)?)
            }
            (Node::Class(_), _) => steps.push(Step::Characters(characters(node, syntax)?)),
            (Node::Anchor("$"), _) => steps.push(Step::End),
            (Node::Sequence(nodes), _) => flatten(nodes, syntax, steps)?,
            (Node::Group(number, inner), _) => {
                steps.push(Step::Open(*number));
                flatten(std::slice::from_ref(inner), syntax, steps)?;
                steps.push(Step::Close(*number));
            }
            (
                &Node::Repeat {
                    ref node,
                    min,
                    max,
                    preference,
                },
                _,
            ) if preference != Some(Preference::Shortest) => {
                let classes = characters(node, syntax)?;
                steps.push(match &classes[..] {
                    [one] => Step::Run(one.clone(), min, max),
                    _ if (min, max) == (0, Some(1)) => Step::Optional(classes),
                    _ => return None,
                });
            }
            _ => return None,
        }
    }
    Some(())
}

impl AnchoredPattern {
    /// Absent unless it finds what PostgreSQL does.
    pub(super) fn new(syntax: &Syntax) -> Option<Self> {
        let Node::Sequence(nodes) = &syntax.root else {
            return None;
        };
        let [Node::Anchor("^"), rest @ ..] = &nodes[..] else {
            return None;
        };
        let mut steps = Vec::new();
        flatten(rest, syntax, &mut steps).filter(|()| steps.len() <= MAX_STEPS)?;
        let (mut depth, mut has_chosen, mut choices) = (0, false, 0);
        for (index, step) in steps.iter().enumerate() {
            let next = (steps[index + 1..].iter())
                .find(|it| !matches!(it, Step::Open(_) | Step::Close(_)));
            let is_forced = match (step, next) {
                (Step::Open(_), _) if depth > 0 => return None,
                (Step::Open(_) | Step::Close(_), _) => {
                    (depth, has_chosen) = (1 - depth, false);
                    continue;
                }
                (Step::Characters(_) | Step::End, _) => continue,
                (Step::Run(_, min, max), _) if Some(*min) == *max => continue,
                (Step::Run(class, ..), Some(Step::Characters(after))) => !class.overlaps(&after[0]),
                _ => false,
            };
            // The length of a forced run depends on where it starts, so it must not follow a choice.
            if std::mem::replace(&mut has_chosen, !is_forced) {
                return None;
            }
            choices += usize::from(!is_forced || choices > 0);
        }
        (choices <= 1 || matches!(steps.last(), Some(Step::End))).then_some(Self {
            steps,
            groups: syntax.groups,
        })
    }

    /// The groups of the match, if there is one. Absent if that takes too long to tell.
    pub(super) fn captures(&self, text: &str) -> Option<Option<Captures>> {
        let mut search = Search {
            text,
            captures: vec![None; self.groups + 1],
            steps_left: STEPS_PER_BYTE * text.len() + MAX_STEPS,
        };
        let end = search.run(&self.steps, 0);
        search.captures[0] = end.map(|end| 0..end);
        (search.steps_left > 0).then_some(end.map(|_| search.captures))
    }
}

struct Search<'a> {
    text: &'a str,
    captures: Captures,
    steps_left: usize,
}

impl Search<'_> {
    fn pass(&self, classes: &[Class], at: usize) -> Option<usize> {
        classes
            .iter()
            .try_fold(at, |at, class| class.pass(self.text, at))
    }

    /// The end of the first match of `steps` from `at` on.
    fn run(&mut self, mut steps: &[Step], mut at: usize) -> Option<usize> {
        while let Some(step) = steps.split_off_first() {
            self.steps_left = self.steps_left.checked_sub(1)?;
            match step {
                Step::Characters(classes) => at = self.pass(classes, at)?,
                Step::Optional(classes) => {
                    if let Some(end) = self
                        .pass(classes, at)
                        .and_then(|after| self.run(steps, after))
                    {
                        return Some(end);
                    }
                }
                Step::Run(class, min, max) => {
                    let least = (0..*min).try_fold(at, |at, _| class.pass(self.text, at))?;
                    let mut most = class.pass_run(self.text, least, max.map(|max| max - min));
                    self.steps_left = self.steps_left.saturating_sub(most - at);
                    while most > least && self.steps_left > 0 {
                        if let Some(end) = self.run(steps, most) {
                            return Some(end);
                        }
                        most = self.text.floor_char_boundary(most - 1);
                    }
                    at = least;
                }
                Step::Open(group) => self.captures[*group] = Some(at..at),
                Step::Close(group) => self.captures[*group]
                    .iter_mut()
                    .for_each(|span| span.end = at),
                Step::End if at < self.text.len() => return None,
                Step::End => {}
            }
        }
        Some(at)
    }
}
