//! Random index arithmetic, for which no test may pass a buffer that lacks a byte written.

use super::*;
use gpusafe_evaluator::random::{SEEDS_VARIABLE, Tape, seeds, shrink};

const CONSTANTS: [i32; 18] = [
    1,
    0,
    2,
    3,
    4,
    -1,
    5,
    7,
    8,
    12,
    15,
    31,
    32,
    -4,
    -3,
    255,
    i32::MAX,
    i32::MIN,
];
const ARGUMENTS: [i32; 16] = [
    5,
    1,
    2,
    3,
    4,
    8,
    13,
    24,
    37,
    0,
    -1,
    -6,
    1 << 30,
    i32::MAX,
    i32::MAX - 3,
    i32::MIN,
];
const INPUTS: [&str; 8] = ["%t", "%a", "%i", "%b", "%n", "%c", "%all", "%x"];
/// Instructions that make `D` from registers `A` and `B`, a constant `K` and a count of bits `S`.
const OPERATIONS: [&str; 40] = [
    "add.s32 D, A, K;",
    "add.s32 D, A, B;",
    "sub.s32 D, A, B;",
    "mul.lo.s32 D, A, B;",
    "mad.lo.s32 D, A, %a, B;",
    "mad.lo.s32 D, A, K, B;",
    "mov.u32 D, K;",
    "not.b32 D, A;",
    "abs.s32 D, A;",
    "min.s32 D, A, B;",
    "max.s32 D, A, K;",
    "min.u32 D, A, B;",
    "div.s32 D, A, B;",
    "div.u32 D, A, %b;",
    "rem.s32 D, A, %a;",
    "rem.u32 D, A, B;",
    "and.b32 D, A, K;",
    "and.b32 D, A, B;",
    "or.b32 D, A, K;",
    "or.b32 D, A, B;",
    "xor.b32 D, A, K;",
    "xor.b32 D, A, B;",
    "shl.b32 D, A, S;",
    "shl.b32 D, A, B;",
    "shl.b32 %r15, -1, A; not.b32 %r15, %r15; and.b32 D, B, %r15;",
    "shr.s32 D, A, S;",
    "shr.u32 D, A, S;",
    "shr.u32 D, A, B;",
    "bfe.u32 D, A, S, 3;",
    "bfe.s32 D, A, S, 1;",
    "cvt.s32.s8 D, A;",
    "and.b32 %r15, A, 248; sub.s32 %r15, A, %r15; cvt.s32.s8 D, %r15;",
    "mad.lo.s32 %r15, B, 65536, A; cvt.u16.u32 %h, %r15; shr.s16 %h, %h, S; cvt.s32.s16 D, %h;",
    "cvt.u32.u16 D, A;",
    "selp.b32 D, A, B, P;",
    "@P add.s32 D, D, K;",
    "mul.hi.s32 %r15, A, 1717986919; shr.u32 %r14, %r15, 31; shr.s32 D, %r15, 1; add.s32 D, D, %r14;",
    "mad.hi.s32 %r15, A, -1840700269, A; shr.s32 D, %r15, 2;",
    "mul.wide.u32 %d1, A, -1431655765; shr.u64 %d1, %d1, 33; cvt.u32.u64 D, %d1;",
    "cvt.s64.s32 %d1, A; mad.wide.u32 %d1, B, K, %d1; shr.s64 %d1, %d1, S; cvt.u32.u64 D, %d1;",
];
/// Ways for a loop to change its variable `D`.
const STEPS: [&str; 8] = [
    "add.s32 D, D, 1;",
    "add.s32 D, D, -1;",
    "add.s32 D, D, K;",
    "add.s32 D, D, %n;",
    "add.s32 D, D, %b;",
    "sub.s32 D, D, %c;",
    "shr.u32 D, D, 1;",
    "shl.b32 D, D, 1;",
];
/// Ways to write at the index `A`, or through the moving pointer.
const WRITES: [&str; 6] = [
    "\nSTORE A\n",
    "mad.wide.u32 %at, A, 4, %out; st.global.u32 [%at+8], 1;",
    "mad.wide.s32 %at, A, 4, %out; @P st.global.u32 [%at], 1;",
    "mov.pred %p3, 0; @P mov.pred %p3, -1; mad.wide.s32 %at, A, 4, %out; @%p3 st.global.u32 [%at], 1;",
    "mad.wide.s32 %at, A, 4, %out; st.global.u64 [%at], 1;",
    "mad.wide.s32 %d0, A, 4, %d0; st.global.u32 [%d0], 1;",
];
const VARIABLES: u32 = 4;

/// Writes a kernel's body, with one write to memory.
struct Author<'t> {
    tape: &'t mut Tape,
    text: String,
    labels: u32,
    /// The variable written last, which is the likeliest to be read.
    latest: String,
}

impl Author<'_> {
    fn variable(&mut self) -> String {
        format!("%r{}", self.tape.below(VARIABLES))
    }

    fn register(&mut self) -> String {
        match self.tape.below(5) {
            0 | 1 => self.latest.clone(),
            2 => self.variable(),
            _ => self.tape.pick(&INPUTS).to_owned(),
        }
    }

    fn label(&mut self) -> String {
        self.labels += 1;
        format!("l{}", self.labels)
    }

    /// Sets `%p0` to a comparison of `left` with something, perhaps combined with another.
    fn test(&mut self, left: &str) {
        let combination = if self.tape.one_in(5) {
            let other = self.register();
            self.test(&other);
            self.tape.pick(&[(".and", ", %p0"), (".or", ", !%p0")])
        } else {
            ("", "")
        };
        let relation = self.tape.pick(&["lt", "ne", "gt", "le", "ge", "lt", "eq"]);
        let ty = self.tape.pick(&["s32", "s32", "u32"]);
        let right = if self.tape.one_in(3) {
            self.tape.pick(&CONSTANTS).to_string()
        } else {
            self.register()
        };
        self.text += &format!(
            "setp.{relation}{}.{ty} %p0, {left}, {right}{};\n",
            combination.0, combination.1
        );
    }

    fn fill(&mut self, template: &str, destination: &str) {
        if template.contains('P') {
            let left = self.register();
            self.test(&left);
        }
        let (a, b) = (self.register(), self.register());
        let (constant, count) = (
            self.tape.pick(&CONSTANTS).to_string(),
            self.tape.pick(&["1", "2", "5", "0", "31"]),
        );
        let holes = [
            (" A", &*a),
            (" B", &b),
            (" K", &constant),
            (" S", count),
            (" D", destination),
            (" P", "%p0"),
        ];
        let fill =
            |text: String, (hole, value): (&str, &str)| text.replace(hole, &format!(" {value}"));
        self.text += &holes.into_iter().fold(template.replace("@P", "@%p0"), fill);
        self.text += "\n";
    }

    fn operations(&mut self) {
        for _ in 0..self.tape.below(3) {
            let common = if self.tape.one_in(2) {
                6
            } else {
                OPERATIONS.len()
            };
            let (template, destination) = (self.tape.pick(&OPERATIONS[..common]), self.variable());
            self.fill(template, &destination);
            self.latest = destination;
        }
    }

    fn statements(&mut self, depth: u32, writes: bool) {
        self.operations();
        if depth > 0 && self.tape.one_in(3) {
            self.compound(depth - 1, false);
        }
        if writes && depth > 0 && !self.tape.one_in(4) {
            self.compound(depth - 1, true);
        } else if writes {
            let template = self.tape.pick(&WRITES);
            self.fill(template, "");
        }
    }

    fn compound(&mut self, depth: u32, writes: bool) {
        let (start, end, variable) = (self.label(), self.label(), self.variable());
        let kind = self.tape.below(4);
        if kind == 0 {
            let left = self.register();
            self.test(&left);
            self.text += &format!("@!%p0 bra {end};\n");
            self.statements(depth, writes);
        } else {
            let first = self
                .tape
                .pick(&["0", "%t", "%a", "%i", "1", &variable])
                .to_owned();
            self.text += &format!("mov.u32 {variable}, {first};\n{start}:\n");
            if kind == 1 {
                self.test(&variable);
                self.text += &format!("@!%p0 bra {end};\n");
            }
            self.latest.clone_from(&variable);
            self.statements(depth, writes);
            let step = self.tape.pick(&STEPS);
            self.fill(step, &variable);
            if kind != 1 {
                self.test(&variable);
                self.text += "@%p0 ";
            }
            self.text += &format!("bra {start};\n");
        }
        self.text += &format!("{end}:\n");
    }
}

/// Draws a kernel and tries it on launches. Counts those that a roomy buffer lets pass.
fn try_kernel(tape: &mut Tape, proved: &mut u32) -> Option<String> {
    let text =
        "mov.u32 %r0, %t; mov.u32 %r1, %i; mov.u32 %r2, %a; mov.u32 %r3, 0; mov.u64 %d0, %out;\n"
            .to_owned();
    let mut author = Author {
        tape,
        text,
        labels: 0,
        latest: "%i".to_owned(),
    };
    author.statements(2, true);
    let ptx = kernel(&author.text);
    let optimised = Optimised::new(&ptx);
    let subject = ptx.contains("bra l").then(|| Subject::new(&ptx).unwrap());
    let subject = subject.filter(|subject| subject.instrumented.plan.kernels[0].counts.hoisted > 0);
    for launch in 0..8 {
        let wild = if launch < 4 { 9 } else { ARGUMENTS.len() };
        let sizes = (
            1 + tape.below(3),
            tape.pick(&[3, 1, 8, 5]),
            [(); 3].map(|()| tape.pick(&ARGUMENTS[..wild])),
        );
        let passes = optimised.proves(sizes, -1 << 44..1 << 44);
        let Some((bytes, is_aligned)) = (passes || subject.is_some())
            .then(|| written(&ptx, sizes))
            .flatten()
        else {
            continue;
        };
        *proved += u32::from(passes);
        if (passes && !is_aligned)
            || too_short(&bytes)
                .into_iter()
                .any(|short| optimised.proves(sizes, short))
        {
            return Some(format!(
                "the proof passes {sizes:?}, which writes {bytes:?}\n{ptx}"
            ));
        } else if let Some(Err(error)) = subject
            .as_ref()
            .map(|subject| compare_short(subject, sizes, &bytes))
        {
            return Some(format!("{error} with {sizes:?}\n{ptx}"));
        }
    }
    None
}

#[test]
fn no_test_passes_a_buffer_that_is_too_short() {
    let (seeds, mut proved) = (seeds(150), 0);
    for seed in seeds.clone() {
        let mut tape = Tape::seeded(seed);
        if let Some(failure) = try_kernel(&mut tape, &mut proved) {
            let smallest = shrink(tape, failure, 300, |tape| try_kernel(tape, &mut 0));
            panic!("{SEEDS_VARIABLE}={seed}..{}: {smallest}", seed + 1);
        }
    }
    println!("{proved} launches proved");
    assert!(u64::from(proved) > (seeds.end - seeds.start) / 2);
}
