//! The real OpenCL driver, wrapped so that one of its calls fails and all that it hands out is counted.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use manylane_kernel::DeviceError;

use crate::driver::opencl::OpenCl;
use crate::driver::{Driver, Pinned, Result, SaveImage};
use crate::launch::Gpu;
use crate::sync::lock;
use crate::{Accelerator, Api, DeviceInfo, DiskCache};

type Compiled = (Arc<<OpenCl as Driver>::Function>, usize);

/// Opens the first OpenCL device again and again, compiling each kernel only once.
pub struct FaultInjector {
    driver: OpenCl,
    info: DeviceInfo,
    compiled: Mutex<HashMap<String, Compiled>>,
}

/// What goes wrong with a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The call of this number, counted from zero, fails.
    Once(usize),
    /// It and all later ones fail.
    Lost(usize),
    /// Every download has a wrong bit in each word.
    Corrupts,
}

/// What a wrapped device has been asked for.
#[derive(Debug, Default)]
pub struct DriverCounts {
    calls: AtomicUsize,
    live: AtomicUsize,
    has_failed: AtomicBool,
}

impl DriverCounts {
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(SeqCst)
    }

    /// The functions, queues and buffers that have not been released.
    pub fn live(&self) -> usize {
        self.live.load(SeqCst)
    }
}

impl FaultInjector {
    /// # Panics
    /// If OpenCL is absent and required.
    pub fn new(shares_memory: bool) -> Option<Arc<Self>> {
        let mut info = super::present("opencl", crate::list(Api::OpenCl))?.remove(0);
        info.capabilities.shares_memory = shares_memory;
        Some(Arc::new(Self {
            driver: OpenCl::open(0).ok()?,
            info,
            compiled: Mutex::default(),
        }))
    }

    pub fn open(self: &Arc<Self>, fault: Fault) -> (Arc<dyn Accelerator>, Arc<DriverCounts>) {
        let (injector, counts) = (self.clone(), Arc::<DriverCounts>::default());
        let driver = FaultyDriver {
            injector,
            fault,
            counts: counts.clone(),
        };
        let gpu = Gpu::new(driver, self.info.clone(), DiskCache::default());
        (Arc::new(gpu), counts)
    }
}

struct FaultyDriver {
    injector: Arc<FaultInjector>,
    fault: Fault,
    counts: Arc<DriverCounts>,
}

struct Counted<T>(T, Arc<DriverCounts>);

impl<T> Drop for Counted<T> {
    fn drop(&mut self) {
        self.1.live.fetch_sub(1, SeqCst);
    }
}

impl<T: Pinned> Pinned for Counted<T> {
    fn words(&mut self) -> &mut [u64] {
        self.0.words()
    }
}

impl FaultyDriver {
    /// The real driver, unless this call is to fail.
    fn call(&self, operation: &str) -> Result<&OpenCl> {
        let number = self.counts.calls.fetch_add(1, SeqCst);
        match self.fault {
            Fault::Once(failing) if number == failing => {}
            Fault::Lost(first) if number >= first => {}
            _ => return Ok(&self.injector.driver),
        }
        self.counts.has_failed.store(true, SeqCst);
        let message = format!("opencl:0 failed to {operation}: injected fault");
        Err(DeviceError::Failed(message))
    }

    fn count<T>(&self, value: T) -> Counted<T> {
        self.counts.live.fetch_add(1, SeqCst);
        Counted(value, self.counts.clone())
    }
}

impl Driver for FaultyDriver {
    const API: Api = Api::OpenCl;

    type Function = Counted<Arc<<OpenCl as Driver>::Function>>;
    type Queue = Counted<<OpenCl as Driver>::Queue>;
    type Buffer = Counted<<OpenCl as Driver>::Buffer>;
    type Pinned = Counted<<OpenCl as Driver>::Pinned>;

    fn identity(&self) -> String {
        format!("{:?}", self.fault)
    }

    fn free_bytes(&self) -> Option<u64> {
        self.injector.driver.free_bytes()
    }

    fn compile(&self, source: &str, _: Option<SaveImage<'_>>) -> Result<(Self::Function, usize)> {
        let (driver, mut compiled) = (self.call("compile")?, lock(&self.injector.compiled));
        if !compiled.contains_key(source) {
            let (function, lanes) = driver.compile(source, None)?;
            compiled.insert(source.to_owned(), (Arc::new(function), lanes));
        }
        let (function, lanes) = compiled[source].clone();
        Ok((self.count(function), lanes))
    }

    fn load(&self, image: &[u8]) -> Result<(Self::Function, usize)> {
        let (function, lanes) = self.call("load")?.load(image)?;
        Ok((self.count(Arc::new(function)), lanes))
    }

    fn queue(&self) -> Result<Self::Queue> {
        Ok(self.count(self.call("create a queue")?.queue()?))
    }

    fn allocate(&self, len_bytes: usize) -> Result<Self::Buffer> {
        Ok(self.count(self.call("allocate")?.allocate(len_bytes)?))
    }

    fn allocate_pinned(&self, len_words: usize) -> Result<Self::Pinned> {
        Ok(self.count(self.call("pin")?.allocate_pinned(len_words)?))
    }

    fn allocate_shared(&self, len_bytes: usize) -> Result<Self::Buffer> {
        Ok(self.count(self.call("allocate")?.allocate_shared(len_bytes)?))
    }

    unsafe fn map(
        &self,
        queue: &Self::Queue,
        buffer: &Self::Buffer,
        bytes: Range<usize>,
        writes: bool,
    ) -> Result<*mut u64> {
        // SAFETY: the caller's promises are passed on.
        unsafe { self.call("map")?.map(&queue.0, &buffer.0, bytes, writes) }
    }

    unsafe fn unmap(
        &self,
        queue: &Self::Queue,
        buffer: &Self::Buffer,
        words: *mut u64,
    ) -> Result<()> {
        // SAFETY: the caller's promises are passed on.
        unsafe { self.injector.driver.unmap(&queue.0, &buffer.0, words) }?;
        self.call("unmap").map(drop)
    }

    unsafe fn upload(
        &self,
        queue: &Self::Queue,
        from: &[u8],
        to: &Self::Buffer,
        at: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promises are passed on.
        unsafe { self.call("upload")?.upload(&queue.0, from, &to.0, at) }
    }

    unsafe fn download(
        &self,
        queue: &Self::Queue,
        from: &Self::Buffer,
        at: usize,
        to: &mut [u8],
    ) -> Result<()> {
        let driver = self.call("download")?;
        // SAFETY: the caller's promises are passed on.
        unsafe { driver.download(&queue.0, &from.0, at, to) }?;
        if self.fault == Fault::Corrupts && to.len() > 8 {
            driver.wait(&queue.0)?;
            to.iter_mut().step_by(8).for_each(|byte| *byte &= 0xfe);
        }
        Ok(())
    }

    unsafe fn launch(
        &self,
        queue: &Self::Queue,
        function: &Self::Function,
        groups: usize,
        lanes: usize,
        buffers: &[&Self::Buffer],
    ) -> Result<()> {
        let buffers: Vec<_> = buffers.iter().map(|buffer| &buffer.0).collect();
        // SAFETY: the caller's promises are passed on.
        unsafe { (self.call("launch")?).launch(&queue.0, &function.0, groups, lanes, &buffers) }
    }

    /// A lost device touches no memory after it is reported, so the real work ends first.
    fn wait(&self, queue: &Self::Queue) -> Result<()> {
        self.injector.driver.wait(&queue.0)?;
        self.call("finish its work").map(drop)
    }
}
