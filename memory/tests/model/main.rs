//! The heap, the registry and the timeline together, against stand-ins for CUDA and for PyTorch.

#![allow(clippy::cast_possible_truncation)]

mod allocations;
mod canaries;
mod framework;
mod gpu;
mod lookups;
#[allow(dead_code)]
#[path = "../../../mmu/tests/allocator/model.rs"]
mod page_tables;
mod random;
mod tensors;
mod timeline;
mod unmapping;

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::cell::Cell;
use std::mem::offset_of;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;

use gpusafe_memory::driver::{Driver, Pool};
use gpusafe_memory::heap::{Heap, Notice, Request, Settings, Suspect, When};
use gpusafe_memory::mirror::Mirror;
use gpusafe_memory::objects::{INITIAL_TABLE_BYTES, Registry, Source, State, TableWriter};
use gpusafe_memory::timeline::Timeline;
use gpusafe_mmu::{Allocator, Error, Guard, Policy};
use gpusafe_plan::{Gaps, Neighbours, Resolved};
use gpusafe_stacks::StackId;
use gpusafe_uapi::address::table_index;
use gpusafe_uapi::device::shadow::UNIT_BYTES;
use gpusafe_uapi::device::{Entry, LISTS, ListHeader, Tables};
use parking_lot::RwLock;
use rand::SeedableRng;
use rand::rngs::StdRng;

use gpu::{CONTEXT, Gpu, Use, Work, stream};
use lookups::Copier;
use page_tables::{Host, Model};

const GPU: gpusafe_mmu::Gpu = gpusafe_mmu::Gpu {
    ordinal: 0,
    uuid: [0; 16],
};
const POOL: Pool = Pool(1);
const STREAMS: usize = 3;
const TAGS: Settings = Settings {
    tags: true,
    alignment: 512,
    guard: Guard::End,
    canary_key: Some([7; 32]),
    quarantine_bytes: 64 << 10,
};
const GUARDS: Settings = Settings {
    tags: false,
    ..TAGS
};

/// A process, as the runtime drives it.
struct Rig {
    heap: Heap<Model>,
    timeline: Arc<Timeline>,
    objects: Arc<RwLock<Registry>>,
    gpu: Arc<Gpu>,
    pages: Model,
    tables: NonNull<u8>,
    /// The GPU's copy of those.
    copy: NonNull<u8>,
    mirror: Option<Mirror<Copier>>,
    buffers: Rc<Cell<usize>>,
}

/// With no more alignment than `calloc` gives, its pages stay untouched.
fn tables_layout() -> Layout {
    Layout::from_size_align(LISTS.end as usize, align_of::<Entry>()).unwrap()
}

impl Drop for Rig {
    fn drop(&mut self) {
        for tables in [self.tables, self.copy] {
            // SAFETY: it was allocated so, and nothing writes it any more.
            unsafe { dealloc(tables.as_ptr(), tables_layout()) }
        }
    }
}

impl Rig {
    fn new(settings: Settings) -> Self {
        let gpu = Arc::new(Gpu::default());
        let pages = gpu.1.clone();
        gpu.state().table_bytes = INITIAL_TABLE_BYTES;
        let (page_tables, rng) = (Box::new(pages.clone()), StdRng::seed_from_u64(1));
        let mut allocator =
            Allocator::with_page_tables(pages.clone(), Policy::default(), Ok(page_tables), rng);
        allocator.use_aperture(Box::new(Host(pages.clone())));
        let (timeline, owned) = (
            Arc::new(Timeline::new(gpu.clone(), Arc::default())),
            allocator.owned_classes(),
        );
        // SAFETY: the layout has a size, and the tables last as long as anything uses them.
        let (tables, copy, writer) = unsafe {
            let [tables, copy] =
                [(); 2].map(|()| NonNull::new(alloc_zeroed(tables_layout())).unwrap());
            (tables, copy, TableWriter::new(tables.cast(), owned, false))
        };
        let objects = Arc::new(RwLock::new(Registry::new(
            writer,
            owned,
            timeline.positions().clone(),
        )));
        let heap = Heap::new(
            gpu.clone(),
            timeline.clone(),
            objects.clone(),
            allocator,
            settings,
        );
        Self {
            heap,
            timeline,
            objects,
            gpu,
            pages,
            tables,
            copy,
            mirror: None,
            buffers: Rc::new(Cell::new(usize::MAX)),
        }
    }

    /// `cudaMalloc`, or `cudaMallocAsync` in a stream.
    fn try_allocate(&mut self, size: u64, in_stream: Option<usize>) -> Result<u64, Error> {
        self.heap.allocate(&Request {
            gpu: GPU,
            size,
            source: in_stream.map_or(Source::Device, |_| Source::StreamOrdered(POOL)),
            stack: StackId::default(),
            context: in_stream.is_none().then_some(CONTEXT),
            stream: in_stream.map(stream),
        })
    }

    fn allocate(&mut self, size: u64, in_stream: Option<usize>) -> u64 {
        self.try_allocate(size, in_stream).unwrap()
    }

    fn end(&mut self, base: u64, when: impl FnOnce(&mut Self) -> When) {
        let object = self.objects.read().at(base).cloned().unwrap();
        self.objects
            .write()
            .end(base, State::Freed(StackId::default()));
        let when = when(self);
        self.heap.free(object, when);
    }

    /// `cudaFree`, or `cudaFreeAsync` in a stream.
    fn free(&mut self, base: u64, in_stream: Option<usize>) {
        self.end(base, |rig| match in_stream {
            Some(number) => When::InStream(stream(number)),
            None => {
                rig.synchronize();
                When::Now
            }
        });
    }

    /// A tagged object that is alone in its window counts as one with guard pages: the start of either is trusted.
    fn resolve(&self, pointer: u64) -> Resolved {
        let resolved = self.objects.read().resolve(pointer);
        match resolved.neighbours() {
            Neighbours::Chunks(Gaps::ENDLESS) => resolved.among(Neighbours::Any),
            _ => resolved,
        }
    }

    fn launch(&mut self, number: usize, used: Use) {
        let timeline = self.timeline.clone();
        let mut queuing = timeline.queue(stream(number));
        queuing.checked();
        if self.heap.has_reuses() {
            self.heap
                .hasten_views(&mut queuing, [used.base].into_iter());
        }
        self.gpu.state().push(stream(number), Work::Kernel(used));
    }

    /// Launches `work` as a kernel that looks pointers up.
    fn launch_with_lookups(&mut self, number: usize, work: Work) {
        if self.mirror.is_none() {
            let (gpu, buffers) = (self.gpu.clone(), self.buffers.clone());
            let own = stream(STREAMS).handle;
            self.mirror = Some(Mirror::new(Copier { gpu, buffers }, &self.objects, own));
            while self.step(STREAMS) {}
        }
        let timeline = self.timeline.clone();
        let mut queuing = timeline.queue(stream(number));
        queuing.checked();
        self.heap.poll();
        for (offset, value) in self.heap.announce_frees(&mut queuing) {
            self.gpu.store_in_tables(stream(number), offset, value);
        }
        let (mirror, position) = (self.mirror.as_mut().unwrap(), queuing.position());
        mirror.refresh((&self.objects, &timeline), stream(number), position);
        self.heap.mind_snapshots(position);
        self.gpu.state().push(stream(number), work);
    }

    /// Launches `work` as the unchecked kernel number `kernel`, among whose arguments are `pointers`.
    fn launch_unchecked(&mut self, number: usize, kernel: usize, pointers: &[u64], work: Work) {
        let queuing = self.timeline.queue(stream(number));
        let launch = Suspect {
            gpu: GPU,
            stream: stream(number),
            point: queuing.point(),
        };
        let kind = (StackId::default(), kernel);
        self.heap.unmap_before(launch, pointers.iter().copied());
        let watched =
            (self.heap).before_unchecked_launch(launch, kind, (pointers.iter().copied(), false));
        self.gpu.state().push(stream(number), work);
        self.heap.read_behind(launch, watched);
    }

    fn touch(&mut self, number: usize, base: u64, size: u64) {
        self.launch(
            number,
            Use {
                base,
                size,
                stamp: 0,
                reads: false,
            },
        );
    }

    /// Launches one kernel that writes `stamp`, and one that must find it.
    fn write_and_read(&mut self, number: usize, base: u64, size: u64, stamp: u64) {
        for reads in [false, true] {
            self.launch(
                number,
                Use {
                    base,
                    size,
                    stamp,
                    reads,
                },
            );
        }
    }

    /// Has the stream `later` wait for what `first` has been given, as the program would.
    fn order(&mut self, first: usize, later: usize) {
        let event = self.gpu.record(stream(first), None).unwrap();
        self.timeline.record(event, Some(stream(first).id), || true);
        (self.timeline).order_after(stream(later).id, event, || {
            self.gpu.order_after(stream(later), event)
        });
    }

    /// Runs the next work of a stream, if it can. A correct kernel must be neither stopped nor misled.
    fn step(&mut self, number: usize) -> bool {
        let Some(work) = self.gpu.state().pop(stream(number)) else {
            // gpusafe's own stream runs as late as it can.
            let is_held = number != STREAMS && self.gpu.state().queued(stream(number)) > 0;
            return is_held && self.step(STREAMS);
        };
        match work {
            Work::Kernel(used) | Work::Unchecked(used) => {
                for address in [used.base, used.base + used.size - 1] {
                    let is_checked = matches!(work, Work::Kernel(_));
                    assert!(
                        !is_checked || self.is_allowed(address),
                        "the tables condemn {used:x?}"
                    );
                    let found = self.gpu.swap(address, used.stamp);
                    assert!(
                        !used.reads || found == Some(used.stamp),
                        "{used:x?} was overwritten"
                    );
                }
            }
            Work::Dangling(address) => {
                let finds = |tables| self.finds(tables, address);
                let is_allowed = finds(self.copy) || finds(self.tables);
                assert!(!is_allowed, "{address:#x} is missed");
            }
            Work::Lookups { present, absent } => {
                let finds = |&address: &u64| self.finds(self.copy, address);
                assert_eq!(present.iter().find(|own| !finds(own)), None);
                assert_eq!(absent.into_iter().find(finds), None);
            }
            // SAFETY: the offsets lie in the tables, and the mirror keeps its buffers.
            Work::Refresh { offsets, from } => unsafe {
                let own = self.tables.add(offsets.start).as_ptr().cast_const();
                let from = from.map_or(own, std::ptr::with_exposed_provenance);
                from.copy_to(self.copy.add(offsets.start).as_ptr(), offsets.len());
            },
            // SAFETY: the heap gave the offset of a field.
            Work::Store { offset, value } => unsafe {
                self.tables.add(offset as usize).cast().write(value)
            },
            Work::Write(start, bytes) => self.gpu.store(start, &bytes),
            Work::Copy(to, from) => {
                (to..)
                    .zip(from)
                    .for_each(|(to, from)| _ = self.gpu.swap(to, self.gpu.load(from)));
            }
            Work::Call(number) => {
                let function = self.gpu.state().functions[number].take();
                function.unwrap()();
            }
            Work::Faulting(address) => {
                let byte = self.pages.state().translate(address);
                assert!(byte.is_none(), "{address:#x} is still mapped");
            }
            Work::Fire(_) | Work::Await(_) => {}
        }
        true
    }

    fn synchronize(&mut self) {
        self.timeline.clone().wait_for_context(CONTEXT, || {
            while (0..=STREAMS).filter(|&number| self.step(number)).count() > 0 {}
            true
        });
        self.heap.after_wait();
    }

    fn read<T>(&self, tables: NonNull<u8>, offset: u64) -> T {
        assert!(offset < self.gpu.state().table_bytes);
        // SAFETY: the offset is within the tables.
        unsafe { tables.add(offset as usize).cast().read() }
    }

    /// Whether the host's tables have `address`.
    fn is_allowed(&self, address: u64) -> bool {
        self.finds(self.tables, address)
    }

    fn finds(&self, tables: NonNull<u8>, address: u64) -> bool {
        const BYTES: u64 = size_of::<Entry>() as u64;
        let holds = |entry: Entry| {
            entry.size & Entry::DEAD == 0
                && (entry.base..entry.base + entry.size).contains(&address)
        };
        let entry: Entry = self.read(
            tables,
            offset_of!(Tables, slots) as u64 + table_index(address).unwrap() * BYTES,
        );
        if entry.base & Entry::LIST == 0 {
            return holds(entry);
        }
        let list = (entry.size >> Entry::SHADOW_SHIFT) * UNIT_BYTES;
        let header: ListHeader = self.read(tables, list);
        assert_eq!(header.version % 2, 0);
        let entries: Vec<Entry> = (1..=header.count.into())
            .map(|index: u64| self.read(tables, list + index * BYTES))
            .collect();
        let plain = |entry: Entry| Entry {
            size: entry.size & Entry::UNSTAMPED,
            ..entry
        };
        assert!(
            (entries.windows(2)).all(|pair| pair[0].base + plain(pair[0]).size <= pair[1].base)
        );
        let passed: u64 = self.read(tables, offset_of!(Tables, header.passed) as u64);
        let counts = |entry: &Entry| {
            entry.size <= Entry::UNSTAMPED || passed.wrapping_sub(entry.size).cast_signed() < 0
        };
        entries.into_iter().filter(counts).map(plain).any(holds)
    }

    fn physical_bytes(&self) -> u64 {
        self.pages.state().physical_bytes()
    }

    /// The bytes of the canaries that have been found changed.
    fn damages(&mut self) -> Vec<u64> {
        let address = |notice| match notice {
            Notice::Damage(damage) => Some(damage.address),
            _ => None,
        };
        self.heap
            .take_notices()
            .into_iter()
            .filter_map(address)
            .collect()
    }

    fn warnings(&mut self) -> usize {
        let notices = self.heap.take_notices().into_iter();
        (notices.filter(|notice| matches!(notice, Notice::Shortfall(_)))).count()
    }

    /// All has been freed, and nothing may be left.
    fn finish(mut self) {
        self.synchronize();
        self.heap.reclaim();
        assert!(self.damages().is_empty());
        assert!(self.pages.state().holds_nothing());
        assert_eq!(self.objects.read().live().count(), 0);
    }
}
