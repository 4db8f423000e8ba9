//! A stand-in for CUDA and the driver. It models the page tables, and panics at any call that the
//! real ones would refuse or that would redirect a page.

use gpusafe_mmu::{
    APERTURE_BYTES, Aperture, CudaError, DriverError, Gpu, Handle, Mapping, MemoryId, PageTables,
    Vmm,
};
use gpusafe_uapi::address::CLASS_SHIFT;
use gpusafe_uapi::nvidia::STATUS_NO_MEMORY;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
const PAGE_SIZES: [u64; 3] = [2 * MIB, 64 * KIB, 4 * KIB];

pub struct Window {
    end: u64,
    handle: Handle,
    pub devices: BTreeSet<i32>,
}

struct Entry {
    writable: bool,
    end: u64,
    page_bytes: u64,
}

#[derive(Default)]
pub struct State {
    /// The GPU's memory, if limited.
    pub capacity: Option<u64>,
    /// Classes whose regions something else has reserved.
    pub taken_classes: Vec<u64>,
    /// A call that always fails.
    pub refused: Option<&'static str>,
    /// The number of a call that runs out of memory.
    pub failing_call: Option<u64>,
    pub calls: u64,
    pub exports: u64,
    pub windows_opened: u64,
    pub windows: BTreeMap<u64, Window>,
    /// The device and size of each handle.
    handles: BTreeMap<u64, (i32, u64)>,
    imported: BTreeMap<u32, Handle>,
    exported: Option<Handle>,
    mappings: BTreeMap<u64, Entry>,
    /// What has been written, by physical byte.
    pub contents: HashMap<(u64, u64), u64>,
}

impl State {
    /// The physical byte that a kernel reaches at `address`.
    pub fn translate(&self, address: u64) -> Option<(u64, u64)> {
        self.page_bytes(address)?;
        let (start, window) = self.window(address);
        Some((window.handle.0, address - start))
    }

    pub fn page_bytes(&self, address: u64) -> Option<u64> {
        let (_, mapping) = self.mappings.range(..=address).next_back()?;
        (address < mapping.end).then_some(mapping.page_bytes)
    }

    /// The bytes that kernels can write, and those that they can only read.
    pub fn mapped_bytes(&self) -> (u64, u64) {
        let sum = |writable| {
            self.mappings
                .iter()
                .filter(|(_, entry)| entry.writable == writable)
                .map(|(start, entry)| entry.end - start)
                .sum()
        };
        (sum(true), sum(false))
    }

    pub fn physical_bytes(&self) -> u64 {
        self.handles.values().map(|(_, bytes)| bytes).sum()
    }

    pub fn holds_nothing(&self) -> bool {
        self.handles.len() + self.windows.len() + self.imported.len() + self.mappings.len() == 0
    }

    pub fn device_of(&self, address: u64) -> i32 {
        self.handles[&self.window(address).1.handle.0].0
    }

    fn window(&self, address: u64) -> (u64, &Window) {
        let (&start, window) = self
            .windows
            .range(..=address)
            .next_back()
            .expect("a window");
        assert!(address < window.end, "{address:#x} lies in no window");
        (start, window)
    }

    fn cuda_call(&mut self, name: &'static str) -> Result<(), CudaError> {
        self.driver_call(name).map_err(|_| {
            if self.refused == Some(name) {
                CudaError(801)
            } else {
                CudaError::OUT_OF_MEMORY
            }
        })
    }

    fn driver_call(&mut self, call: &'static str) -> Result<(), DriverError> {
        self.calls += 1;
        if self.refused == Some(call) {
            Err(DriverError::Status { call, status: 0x56 })
        } else if self.failing_call == Some(self.calls) {
            Err(DriverError::Status {
                call,
                status: STATUS_NO_MEMORY,
            })
        } else {
            Ok(())
        }
    }

    /// The physical bytes that the host reaches through the aperture.
    fn reach(
        &mut self,
        memory: MemoryId,
        offset: u64,
        length: usize,
    ) -> Result<impl Iterator<Item = (u64, u64)> + use<>, DriverError> {
        self.driver_call("map for the host")?;
        let (handle, end) = (self.imported[&memory.0].0, offset + length as u64);
        assert!(end <= self.handles[&handle].1);
        assert_eq!(offset / APERTURE_BYTES, (end - 1) / APERTURE_BYTES);
        Ok((offset..end).map(move |offset| (handle, offset)))
    }

    /// Unmaps a range. Like the driver, it refuses to cut through a page.
    fn clear(&mut self, pages: &Range<u64>) -> Result<(), DriverError> {
        for edge in [pages.start, pages.end] {
            if let Some((_, mapping)) = self.mappings.range_mut(..edge).next_back()
                && mapping.end > edge
            {
                if edge % mapping.page_bytes != 0 {
                    return Err(DriverError::Status {
                        call: "split",
                        status: 0x1e,
                    });
                }
                let rest = Entry { ..*mapping };
                mapping.end = edge;
                self.mappings.insert(edge, rest);
            }
        }
        while let Some((&start, _)) = self.mappings.range(pages.clone()).next() {
            self.mappings.remove(&start);
        }
        Ok(())
    }
}

#[derive(Clone, Default)]
pub struct Model(Arc<Mutex<State>>);

impl Model {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

impl Vmm for Model {
    fn reserve(&self, address: u64, _bytes: u64) -> Result<bool, CudaError> {
        Ok(!self
            .state()
            .taken_classes
            .contains(&(address >> CLASS_SHIFT)))
    }

    fn create(&self, ordinal: i32, bytes: u64) -> Result<Handle, CudaError> {
        let mut state = self.state();
        state.cuda_call("create")?;
        assert!(bytes > 0 && bytes.is_multiple_of(2 * MIB));
        if state
            .capacity
            .is_some_and(|capacity| state.physical_bytes() + bytes > capacity)
        {
            return Err(CudaError::OUT_OF_MEMORY);
        }
        let handle = state.calls;
        state.handles.insert(handle, (ordinal, bytes));
        Ok(Handle(handle))
    }

    fn release(&self, handle: Handle) -> Result<(), CudaError> {
        self.state()
            .handles
            .remove(&handle.0)
            .expect("a live handle");
        Ok(())
    }

    fn map(&self, address: u64, bytes: u64, handle: Handle) -> Result<(), CudaError> {
        let mut state = self.state();
        state.cuda_call("map window")?;
        assert!(address.is_multiple_of(2 * MIB) && bytes == state.handles[&handle.0].1);
        assert!(!state.taken_classes.contains(&(address >> CLASS_SHIFT)));
        let below = state.windows.range(..address + bytes).next_back();
        assert!(
            below.is_none_or(|(_, window)| window.end <= address),
            "windows overlap"
        );
        state.windows.insert(
            address,
            Window {
                end: address + bytes,
                handle,
                devices: BTreeSet::new(),
            },
        );
        state.windows_opened += 1;
        Ok(())
    }

    fn set_access(
        &self,
        address: u64,
        bytes: u64,
        ordinal: i32,
        allow: bool,
    ) -> Result<(), CudaError> {
        let mut state = self.state();
        state.cuda_call("set access")?;
        if ordinal == state.device_of(address) {
            state.mappings.insert(
                address,
                Entry {
                    writable: true,
                    end: address + bytes,
                    page_bytes: 2 * MIB,
                },
            );
        }
        let devices = &mut state.windows.get_mut(&address).expect("a window").devices;
        devices.retain(|&device| device != ordinal);
        devices.extend(allow.then_some(ordinal));
        Ok(())
    }

    fn unmap(&self, address: u64, bytes: u64) -> Result<(), CudaError> {
        let mut state = self.state();
        assert_eq!(
            state.windows.remove(&address).expect("a window").end,
            address + bytes
        );
        state.clear(&(address..address + bytes)).unwrap();
        Ok(())
    }

    fn export(&self, handle: Handle) -> Result<OwnedFd, CudaError> {
        let mut state = self.state();
        state.cuda_call("export")?;
        state.exported = Some(handle);
        state.exports += 1;
        Ok(File::open("/dev/null").unwrap().into())
    }
}

impl PageTables for Model {
    fn import(&mut self, _gpu: Gpu, _exported: BorrowedFd<'_>) -> Result<MemoryId, DriverError> {
        let mut state = self.state();
        state.driver_call("import")?;
        let (id, handle) = (u32::try_from(state.calls).unwrap(), state.exported.unwrap());
        state.imported.insert(id, handle);
        Ok(MemoryId(id))
    }

    fn forget(&mut self, memory: MemoryId) -> Result<(), DriverError> {
        self.state()
            .imported
            .remove(&memory.0)
            .expect("imported memory");
        Ok(())
    }

    fn map(&mut self, gpu: Gpu, mapping: Mapping) -> Result<(), DriverError> {
        let Mapping {
            pages,
            memory,
            offset,
            writable,
        } = mapping;
        let mut state = self.state();
        state.driver_call("map pages")?;
        let (start, window) = state.window(pages.start);
        assert!(pages.end <= window.end && gpu.ordinal == state.device_of(start));
        assert_eq!(
            (state.imported[&memory.0], offset),
            (window.handle, pages.start - start),
            "redirected"
        );
        let fits = |page: &u64| (pages.start | pages.end | offset).is_multiple_of(*page);
        let page_bytes = PAGE_SIZES.into_iter().find(fits).expect("whole pages");
        state.clear(&pages)?;
        state.mappings.insert(
            pages.start,
            Entry {
                writable,
                end: pages.end,
                page_bytes,
            },
        );
        Ok(())
    }

    fn unmap(&mut self, _gpu: Gpu, pages: Range<u64>) -> Result<(), DriverError> {
        let mut state = self.state();
        if state.refused == Some("unmap pages") {
            state.driver_call("unmap pages")?;
        }
        assert!(pages.end <= state.window(pages.start).1.end);
        state.clear(&pages)
    }
}

/// The aperture of a [`Model`].
pub struct Host(pub Model);

impl Aperture for Host {
    fn import(&mut self, gpu: Gpu, exported: BorrowedFd<'_>) -> Result<MemoryId, DriverError> {
        self.0.import(gpu, exported)
    }

    fn forget(&mut self, memory: MemoryId) -> Result<(), DriverError> {
        self.0.forget(memory)
    }

    fn read(
        &mut self,
        (_, memory): (Gpu, MemoryId),
        offset: u64,
        bytes: &mut [u8],
    ) -> Result<(), DriverError> {
        let mut state = self.0.state();
        for (at, byte) in state.reach(memory, offset, bytes.len())?.zip(bytes) {
            *byte = state
                .contents
                .get(&at)
                .map_or(0, |own| own.to_le_bytes()[0]);
        }
        Ok(())
    }

    fn write(
        &mut self,
        (_, memory): (Gpu, MemoryId),
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), DriverError> {
        let mut state = self.0.state();
        let places = state.reach(memory, offset, bytes.len())?;
        (state.contents).extend(places.zip(bytes.iter().map(|&byte| byte.into())));
        Ok(())
    }
}
