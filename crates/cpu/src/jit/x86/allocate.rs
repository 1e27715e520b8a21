//! Interleaves the copies of a body, and gives each value a register as its code is written.
//!
//! The code is straight, so the best value to spill is known: the one whose next use is furthest off. A
//! constant is a value that starts out spilled.

use iced_x86::Register;

use super::COPIES;
use super::assemble::{Assembler, Operand};
use super::body::{Body, Node, Virtual};

/// A value of one copy.
type Id = usize;

#[derive(Clone, Default)]
struct ValueLocation {
    register: Option<Register>,
    memory: Option<Operand>,
    /// The positions of its readers that are still to come, the next one last.
    uses: Vec<usize>,
}

struct Allocator<'a> {
    body: &'a Body,
    assembler: &'a mut Assembler,
    places: Vec<ValueLocation>,
    /// The vector registers, then the mask registers, each with what it holds.
    files: [Vec<(Register, Option<Id>)>; 2],
    /// The operands of the current instruction, which must not be spilled.
    pinned: Vec<Id>,
    free_lines: Vec<usize>,
    lines: usize,
}

/// Writes the loop's body. Returns the lines of scratch memory that it needs.
pub(super) fn allocate(body: &Body, assembler: &mut Assembler) -> usize {
    let mut is_needed: Vec<bool> = body.nodes.iter().map(|node| node.is_effect()).collect();
    for (index, node) in body.nodes.iter().enumerate().rev() {
        if is_needed[index] {
            node.operands()
                .for_each(|operand| is_needed[operand.0] = true);
        }
    }
    let mut allocator = Allocator {
        body,
        places: vec![ValueLocation::default(); COPIES * body.nodes.len()],
        files: assembler
            .files()
            .map(|file| file.into_iter().map(|register| (register, None)).collect()),
        pinned: Vec::new(),
        free_lines: Vec::new(),
        lines: assembler.first_free_line(),
        assembler,
    };
    let mut order = Vec::new();
    for (index, &node) in body
        .nodes
        .iter()
        .enumerate()
        .filter(|(index, _)| is_needed[*index])
    {
        match node {
            Node::Constant(line) => {
                allocator.places[COPIES * index].memory = Some(Operand::Constant(line))
            }
            Node::Scalar(_) | Node::Prefetch(..) => order.push((Virtual(index), 0)),
            _ => order.extend((0..COPIES).map(|copy| (Virtual(index), copy))),
        }
    }
    for (position, &(value, copy)) in order.iter().enumerate().rev() {
        for operand in body.nodes[value.0].operands() {
            let id = allocator.id(operand, copy);
            allocator.places[id].uses.push(position);
        }
    }
    order
        .into_iter()
        .for_each(|(value, copy)| allocator.write(value, copy));
    allocator.lines
}

impl Allocator<'_> {
    fn id(&self, value: Virtual, copy: usize) -> Id {
        let is_shared = matches!(
            self.body.nodes[value.0],
            Node::Constant(_) | Node::Scalar(_)
        );
        COPIES * value.0 + if is_shared { 0 } else { copy }
    }

    fn file(&self, id: Id) -> usize {
        usize::from(self.body.is_mask[id / COPIES])
    }

    fn write(&mut self, value: Virtual, copy: usize) {
        let (node, result) = (self.body.nodes[value.0], self.id(value, copy));
        let ids: Vec<Id> = node
            .operands()
            .map(|operand| self.id(operand, copy))
            .collect();
        for &id in &ids {
            self.places[id].uses.pop();
        }
        self.pinned.clone_from(&ids);
        match node {
            Node::Constant(_) => {}
            Node::Prefetch(slot, ty) => self.assembler.prefetch(slot, ty),
            Node::Scalar(slot) => {
                let to = self.define(result);
                self.assembler.broadcast(to, slot);
            }
            Node::Load(slot, ty) => {
                let to = self.define(result);
                self.assembler.load(to, slot, ty, copy);
            }
            Node::Store(slot, ty, _) => {
                let from = self.register(ids[0]);
                self.assembler.store(from, slot, ty, copy);
            }
            Node::Total(number) => {
                self.places[result].memory = Some(Operand::Total(COPIES * number + copy));
            }
            Node::SetTotal(number, _) => {
                let from = self.register(ids[0]);
                self.assembler
                    .save(from, Operand::Total(COPIES * number + copy));
            }
            Node::Unary(code, _, immediate) => {
                let a = self.anywhere(ids[0]);
                let to = self.define(result);
                self.assembler.operation(code, &[to.into(), a], immediate);
            }
            Node::Binary(code, .., immediate) => {
                let (a, b) = (self.register(ids[0]), self.anywhere(ids[1]));
                let to = self.define(result);
                self.assembler
                    .operation(code, &[to.into(), a.into(), b], immediate);
            }
            Node::Select(..) => {
                let (condition, otherwise) = (self.register(ids[0]), self.register(ids[2]));
                let then = self.anywhere(ids[1]);
                let to = self.define(result);
                self.assembler.select(to, condition, then, otherwise);
            }
            Node::Fma(_, negated) => self.fma(result, &ids, negated),
            Node::Rare(function, _) => {
                let (argument, is_rare) = (self.register(ids[1]), self.register(ids[2]));
                let to = self.overwrite(result, ids[0]);
                self.assembler.rare(function, to, argument, is_rare);
            }
        }
        ids.into_iter().for_each(|id| self.release(id));
    }

    /// One operand is overwritten, and one more may be in memory.
    fn fma(&mut self, result: Id, ids: &[Id], negated: [bool; 2]) {
        let is_in_memory = |place: &ValueLocation| place.register.is_none();
        let cost = |&n: &usize| {
            let place = &self.places[ids[n]];
            (
                is_in_memory(place) || !place.uses.is_empty(),
                !is_in_memory(place),
            )
        };
        let first = (0..3).min_by_key(cost).unwrap_or(0);
        let mut others = [(first + 1) % 3, (first + 2) % 3];
        others.sort_by_key(|&n| is_in_memory(&self.places[ids[n]]));
        let (second, third) = (self.register(ids[others[0]]), self.anywhere(ids[others[1]]));
        let to = self.overwrite(result, ids[first]);
        let addend = [first, others[0], others[1]].iter().position(|&n| n == 2);
        self.assembler.fma(
            [to.into(), second.into(), third],
            addend.unwrap_or(0),
            negated,
        );
    }

    /// A register for `result` that starts with the value of `operand`.
    fn overwrite(&mut self, result: Id, operand: Id) -> Register {
        let place = &mut self.places[operand];
        if let Some(register) = place.register.take_if(|_| place.uses.is_empty()) {
            let holder = self.files[0]
                .iter_mut()
                .find(|(known, _)| *known == register);
            holder.expect("a value's register is in its file").1 = Some(result);
            self.places[result].register = Some(register);
            return register;
        }
        let from = self.anywhere(operand);
        let to = self.take(result);
        self.assembler.restore(to, from);
        to
    }

    /// A register for `result`, which may be that of an operand that ends here.
    fn define(&mut self, result: Id) -> Register {
        for id in std::mem::take(&mut self.pinned) {
            self.vacate(id);
        }
        self.take(result)
    }

    /// An instruction on masks takes none from memory.
    fn anywhere(&mut self, id: Id) -> Operand {
        match (self.places[id].register, self.places[id].memory) {
            (None, Some(memory)) if self.file(id) == 0 => memory,
            _ => self.register(id).into(),
        }
    }

    fn register(&mut self, id: Id) -> Register {
        self.places[id].register.unwrap_or_else(|| {
            let from = self.places[id]
                .memory
                .expect("a value is defined before its use");
            let to = self.take(id);
            self.assembler.restore(to, from);
            to
        })
    }

    /// Gives `id` a free register, or else that of the value which is needed last.
    fn take(&mut self, id: Id) -> Register {
        let (file, places) = (self.file(id), &self.places);
        let worth = |holder: Option<Id>| match holder {
            None => usize::MAX,
            Some(holder) if self.pinned.contains(&holder) => 0,
            Some(holder) => places[holder]
                .uses
                .last()
                .map_or(usize::MAX, |next| next + 1),
        };
        let registers = self.files[file].iter_mut();
        let chosen = registers.max_by_key(|(_, holder)| worth(*holder));
        let (register, holder) = chosen.expect("a file has registers");
        if let Some(place) = holder.replace(id).map(|evicted| &mut self.places[evicted]) {
            place.register = None;
            if place.memory.is_none() {
                let line = self.free_lines.pop().unwrap_or(self.lines);
                self.lines = self.lines.max(line + 1);
                place.memory = Some(Operand::Spilled(line));
                self.assembler.save(*register, Operand::Spilled(line));
            }
        }
        self.places[id].register = Some(*register);
        *register
    }

    /// Frees what `id` holds, if nothing reads it any more.
    fn release(&mut self, id: Id) {
        self.vacate(id);
        let place = &mut self.places[id];
        if let Some(Operand::Spilled(line)) = place.memory.take_if(|_| place.uses.is_empty()) {
            self.free_lines.push(line);
        }
    }

    /// The same for its register alone.
    fn vacate(&mut self, id: Id) {
        let (file, place) = (self.file(id), &mut self.places[id]);
        if let Some(register) = place.register.take_if(|_| place.uses.is_empty()) {
            let held = self.files[file]
                .iter_mut()
                .filter(|(known, _)| *known == register);
            held.for_each(|(_, holder)| *holder = None);
        }
    }
}
