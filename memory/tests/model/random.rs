//! Seeded correct programs of allocations, frees, streams, captures and launches, against a plain list
//! of what is live. `GPUSAFE_ROUNDS` sets how many.

use gpusafe_memory::heap::When;
use gpusafe_plan::{Gaps, Neighbours, Resolved};
use gpusafe_uapi::address::{class_of, slot_bytes};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::framework::Framework;
use crate::gpu::{Use, Work};
use crate::{GUARDS, Rig, STREAMS, TAGS};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Plain,
    Ordered,
    Tensor,
}

#[derive(Clone, Copy, Debug)]
struct Live {
    kind: Kind,
    used: Use,
    /// The stream that used it last.
    stream: usize,
}

struct Program {
    rig: Rig,
    random: StdRng,
    torch: Framework,
    pool: Framework,
    live: Vec<Live>,
    /// The tensors of a graph, in the order in which it uses them.
    graph: Vec<Use>,
    /// Since the last wait.
    freed: Vec<Use>,
    /// Each launch with lookups follows all earlier work.
    orders_lookups: bool,
}

impl Program {
    fn size(&mut self) -> u64 {
        let magnitude = 1 << self.random.random_range(0..=25);
        self.random.random_range(1..=magnitude)
    }

    fn allocate(&mut self) {
        let kind = *[Kind::Plain, Kind::Ordered, Kind::Tensor]
            .choose(&mut self.random)
            .unwrap();
        let stream = if kind == Kind::Tensor {
            0
        } else {
            self.random.random_range(0..STREAMS)
        };
        let size = self.size();
        let base = match kind {
            Kind::Tensor => self.torch.allocate(&mut self.rig, size),
            _ => self
                .rig
                .allocate(size, (kind == Kind::Ordered).then_some(stream)),
        };
        assert!(base.is_multiple_of(512));
        for other in self.live.iter().map(|other| other.used) {
            assert!(base + size + 512 <= other.base || other.base + other.size + 512 <= base);
        }
        let used = Use {
            base,
            size,
            stamp: self.random.random(),
            reads: false,
        };
        self.rig.launch(stream, used);
        self.live.push(Live {
            kind,
            used: Use {
                reads: true,
                ..used
            },
            stream,
        });
    }

    /// Makes the object at `index` safe to use in `stream`.
    fn hand_over(&mut self, index: usize, stream: usize) {
        let last = std::mem::replace(&mut self.live[index].stream, stream);
        if last != stream {
            self.rig.order(last, stream);
        }
    }

    fn launch(&mut self, index: usize) {
        let stream = self.random.random_range(0..STREAMS);
        self.hand_over(index, stream);
        let used @ Use { base, size, .. } = self.live[index].used;
        for pointer in [base - 8, base, base + size / 2, base + size] {
            let resolved = self.rig.objects.read().resolve(pointer);
            assert_eq!(resolved.among(Neighbours::Any), Resolved::live(base, size));
            let Neighbours::Chunks(gaps) = resolved.neighbours() else {
                continue;
            };
            assert_eq!(gaps.min(Gaps::both(256)), Gaps::both(256));
            let zone = base - u64::from(gaps.below)..base + size + u64::from(gaps.above);
            let others = self.live.iter().map(|other| other.used);
            let mut inside =
                others.filter(|own| own.base < zone.end && zone.start < own.base + own.size);
            // Endless gaps reach into other slots, which lie at random.
            let is_apart = |own: Use| {
                gaps == Gaps::ENDLESS && (own.base ^ base) >= slot_bytes(class_of(base).unwrap())
            };
            assert!(inside.all(|own| own.base == base || is_apart(own)));
        }
        match self.random.random_range(0..4) {
            0 => {}
            // It gets a snapshot, with the live objects and no more.
            1 if self.orders_lookups => {
                (0..STREAMS).for_each(|other| self.rig.order(other, stream));
                let all = self.live.iter().map(|live| live.used);
                let (present, absent) = all.map(|own| (own.base, own.base + own.size)).unzip();
                (self.rig).launch_with_lookups(stream, Work::Lookups { present, absent });
                return self.rig.launch(stream, used);
            }
            1 => {
                let others = (0..STREAMS).filter(|_| self.random.random_ratio(3, 4));
                others.for_each(|other| self.rig.order(other, stream));
                return self.rig.launch_with_lookups(stream, Work::Kernel(used));
            }
            _ => return self.rig.launch(stream, used),
        }
        // An unchecked kernel's arguments may hold words that it ignores.
        let ignored = self.live.choose(&mut self.random).unwrap().used.base;
        let stale = self.freed.last().map_or(0, |freed| freed.base);
        let kernel = self.random.random_range(0..1000);
        let words = [base, ignored, stale];
        (self.rig).launch_unchecked(stream, kernel, &words, Work::Unchecked(used));
    }

    fn free(&mut self, index: usize) {
        let Live { kind, used, .. } = self.live[index];
        let stream = if kind == Kind::Tensor {
            0
        } else {
            self.random.random_range(0..STREAMS)
        };
        self.hand_over(index, stream);
        self.live.swap_remove(index);
        match (kind, self.random.random_range(0..20)) {
            (Kind::Tensor, _) => self.torch.free(&mut self.rig, used.base),
            (_, 0) => self.rig.free(used.base, None),
            // As while another thread captures.
            (_, 1) => self.rig.end(used.base, |_| When::Settled),
            _ => self.rig.free(used.base, Some(stream)),
        }
        let resolved = self.rig.resolve(used.base);
        assert!(matches!(resolved, Resolved::Dead { base, .. } if base == used.base));
        self.freed.push(used);
    }

    fn capture(&mut self) {
        let sizes = [(); 2].map(|()| self.size());
        for (base, size) in sizes.map(|size| (self.pool.allocate(&mut self.rig, size), size)) {
            let used = Use {
                base,
                size,
                stamp: self.random.random(),
                reads: false,
            };
            self.graph.extend([
                used,
                Use {
                    reads: true,
                    ..used
                },
            ]);
            self.pool.free(&mut self.rig, base);
        }
    }

    fn replay(&mut self) {
        for &used in &self.graph {
            let Resolved::Live { base, size, .. } =
                self.rig.objects.read().resolve_for_graph(used.base)
            else {
                panic!("{used:x?} is dead for its graph");
            };
            assert!(base <= used.base && used.base + used.size <= base + size);
            self.rig.launch(0, used);
        }
    }

    /// After a wait, kernels may reach the live objects and nothing else.
    fn wait(&mut self) {
        self.rig.synchronize();
        let ends = self.live.iter().map(|live| live.used.base + live.used.size);
        for address in ends.chain(self.freed.drain(..).map(|used| used.base)) {
            // Guard pages stay mapped for the next tensor.
            let objects = self.rig.objects.read();
            let is_kept =
                !objects.is_tagged(address) && self.rig.pages.state().translate(address).is_some();
            let is_live = (self.live.iter())
                .any(|live| (live.used.base..live.used.base + live.used.size).contains(&address));
            assert!(
                is_kept || self.rig.is_allowed(address) == is_live,
                "{address:#x}"
            );
        }
    }

    fn step(&mut self) {
        let index = (!self.live.is_empty()).then(|| self.random.random_range(0..self.live.len()));
        match (self.random.random_range(0..1000), index) {
            (0..250, _) if self.live.len() < 80 => self.allocate(),
            (0..470, Some(index)) => self.free(index),
            (470..700, Some(index)) => self.launch(index),
            (700..705, _) if self.graph.len() < 60 => self.capture(),
            (705..708, _) => self.replay(),
            (708..711, _) => self.wait(),
            (711..725, _) => self.rig.heap.poll(),
            (725..728, _) => _ = self.rig.heap.reclaim(),
            (728..731, _) => self.rig.heap.scan_canaries(),
            _ => {
                let stream = self.random.random_range(0..STREAMS);
                (0..self.random.random_range(0..6)).for_each(|_| _ = self.rig.step(stream));
            }
        }
    }
}

#[test]
fn no_correct_kernel_is_stopped_or_loses_its_data_and_nothing_is_left_behind() {
    let rounds = std::env::var("GPUSAFE_ROUNDS").map_or(6, |rounds| rounds.parse().unwrap());
    for seed in 0..rounds {
        println!("seed {seed}");
        let mut program = Program {
            rig: Rig::new([TAGS, TAGS, GUARDS][(seed % 3) as usize]),
            random: StdRng::seed_from_u64(seed),
            torch: Framework::new(seed % 2 == 1, false),
            pool: Framework::new(false, true),
            live: Vec::new(),
            graph: Vec::new(),
            freed: Vec::new(),
            orders_lookups: seed % 4 < 2,
        };
        (0..15_000).for_each(|_| program.step());
        while !program.live.is_empty() {
            program.free(0);
        }
        program.wait();
        let Program {
            mut rig,
            mut torch,
            mut pool,
            ..
        } = program;
        torch.empty(&mut rig);
        pool.empty(&mut rig);
        rig.finish();
    }
}
