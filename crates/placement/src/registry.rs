//! This machine's GPUs, with their profiles and what has been learnt of them.
//!
//! The list of GPUs and their profiles are cached on disk. So a process can tell that none would help
//! without loading a driver.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use manylane_gpu::{Accelerator, Api, DeviceInfo, DiskCache, Profile};
use manylane_kernel::DeviceError;

use crate::admission::AdmissionControl;
use crate::device::DeviceId;
use crate::lock;
use crate::statistics::{
    COOL_DOWN, Calibration, GpuStatistics, RuntimeStatistics, VectorStatistics,
};

/// How long each kind of entry on disk is believed. A profile may have been measured while another
/// process had the card, so it is not kept for ever.
const LIST_AGE: Duration = Duration::from_secs(3600);
const CALIBRATION_AGE: Duration = Duration::from_secs(3600);
const PROFILE_AGE: Duration = Duration::from_secs(30 * 86_400);

/// The variables that change which devices are listed.
const LIST_VARIABLES: &[&str] = &[
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "OCL_ICD_VENDORS",
    "POCL_DEVICES",
    "MANYLANE_NVRTC",
    #[cfg(debug_assertions)]
    "MANYLANE_GPU_WITHOUT",
    #[cfg(debug_assertions)]
    "MANYLANE_TEST_PROFILE",
    "HOSTNAME",
];

/// A guess at the seconds for a new device's self-test and measurement.
const FIRST_USE: f64 = 2.0;

/// With less room than this, copies are too short to show a card's speed to later processes.
const FAIR_ROOM_BYTES: u64 = 1 << 30;

/// The kernels whose runtime statistics are kept. Past this, all are forgotten.
const MAX_KERNELS: usize = 1024;

/// A GPU that `auto` may use.
#[derive(Clone, Debug)]
pub struct KnownGpu {
    /// Its API and index. For the [`unknown`](Self::unknown) GPU, this is the CPU.
    pub name: DeviceId,
    /// Its maker, model and driver, on one line.
    pub kind: String,
    /// All of its memory, whether free or not.
    pub memory_bytes: u64,
    /// Absent until it has been measured.
    pub profile: Option<Profile>,
    /// Whether this process has opened it for `auto`.
    pub is_open: bool,
    /// When it last failed, and how.
    failure: Option<(Instant, String)>,
}

impl KnownGpu {
    /// What stands for the GPUs before any driver has been asked.
    pub fn unknown() -> Self {
        Self::new(DeviceId::CPU, String::new(), u64::MAX)
    }

    fn new(name: DeviceId, kind: String, memory_bytes: u64) -> Self {
        Self {
            name,
            kind,
            memory_bytes,
            profile: None,
            is_open: false,
            failure: None,
        }
    }

    /// Its profile. Until there is one it is assumed to be the fastest known, so that it is measured when
    /// some GPU could help.
    pub fn profile_or_best(&self) -> Profile {
        self.profile.unwrap_or_else(|| {
            let mut best = Profile::PUBLISHED[0].1;
            best.open += FIRST_USE;
            best
        })
    }

    /// Why it failed, for as long as that keeps it out.
    pub fn failure(&self) -> Option<&str> {
        let (since, why) = self.failure.as_ref()?;
        (since.elapsed() < COOL_DOWN).then_some(why)
    }
}

/// Lists, opens and measures a machine's GPUs, and holds the runtime statistics of each kernel.
#[derive(Debug, Default)]
pub struct DeviceRegistry {
    disk_cache: DiskCache,
    /// The devices that a test has put in the place of the machine's.
    given: BTreeMap<DeviceId, Arc<dyn Accelerator>>,
    may_have_gpus: OnceLock<bool>,
    /// The seconds that this process took to ask each driver for its devices, once it has.
    listing: OnceLock<BTreeMap<Api, f64>>,
    is_listing: AtomicBool,
    known_gpus: OnceLock<Mutex<Option<Arc<Vec<KnownGpu>>>>>,
    /// Held while a card is measured, so that no other measurement disturbs it.
    measuring: Mutex<()>,
    statistics: Mutex<HashMap<u64, Arc<Mutex<RuntimeStatistics>>>>,
    /// Shares the GPUs' queues between all pipelines.
    pub admission: Arc<AdmissionControl>,
    /// The runtime statistics of all work on vectors.
    pub vectors: Mutex<VectorStatistics>,
}

impl DeviceRegistry {
    /// The machine's, which all sessions of a process share.
    pub fn shared() -> Arc<Self> {
        static SHARED: LazyLock<Arc<DeviceRegistry>> = LazyLock::new(|| {
            Arc::new(DeviceRegistry {
                disk_cache: DiskCache::usual(),
                ..DeviceRegistry::default()
            })
        });
        SHARED.clone()
    }

    /// A machine with these GPUs, already measured.
    #[cfg(debug_assertions)]
    pub fn of(gpus: &[(Arc<dyn Accelerator>, Profile)], disk_cache: DiskCache) -> Arc<Self> {
        let name = |index| DeviceId(Some((Api::OpenCl, index)));
        let known_gpus = gpus
            .iter()
            .enumerate()
            .map(|(index, (gpu, profile))| KnownGpu {
                profile: Some(*profile),
                ..KnownGpu::new(name(index), kind(gpu.info()), gpu.info().memory_bytes)
            });
        Arc::new(Self {
            disk_cache,
            given: (0..)
                .map(name)
                .zip(gpus.iter().map(|gpu| gpu.0.clone()))
                .collect(),
            may_have_gpus: true.into(),
            listing: BTreeMap::new().into(),
            known_gpus: Mutex::new(Some(Arc::new(known_gpus.collect()))).into(),
            ..Self::default()
        })
    }

    /// It loads no driver. A mistake in the test setting counts, so that it comes to be reported.
    pub(crate) fn may_have_gpus(&self) -> bool {
        let look = || manylane_gpu::may_be_present() || manylane_gpu::test_profile() != Ok(None);
        *self.may_have_gpus.get_or_init(look)
    }

    /// Opens a GPU, which may take seconds the first time.
    pub fn open(&self, name: DeviceId) -> Result<Arc<dyn Accelerator>, DeviceError> {
        match (self.given.get(&name), name.0) {
            (Some(gpu), _) => Ok(gpu.clone()),
            (_, Some((api, index))) => manylane_gpu::open(api, index),
            (_, None) => Err(DeviceError::Unavailable("the CPU is no GPU".to_owned())),
        }
    }

    /// The GPUs, if this process or a recent one has listed them. It loads no driver.
    pub fn known_gpus(&self) -> Option<Arc<Vec<KnownGpu>>> {
        lock(self.slot()).clone()
    }

    fn slot(&self) -> &Mutex<Option<Arc<Vec<KnownGpu>>>> {
        self.known_gpus.get_or_init(|| {
            let card = |line: &str| {
                let [name, memory_bytes, kind] = line.splitn(3, '\t').collect::<Vec<_>>()[..]
                else {
                    return None;
                };
                let card = KnownGpu::new(
                    name.parse().ok()?,
                    kind.to_owned(),
                    memory_bytes.parse().ok()?,
                );
                Some(self.with_profile(card))
            };
            // The drivers are asked again before a GPU is used, so only an empty list must be fresh.
            let read_cached = |max_age| self.read_cached(&["gpus", &list_key()], max_age);
            let text = read_cached(PROFILE_AGE)
                .filter(|text| !text.is_empty())
                .or_else(|| read_cached(LIST_AGE));
            Mutex::new(
                text.and_then(|text| text.lines().map(card).collect::<Option<_>>().map(Arc::new)),
            )
        })
    }

    fn with_profile(&self, mut card: KnownGpu) -> KnownGpu {
        let measured = || {
            self.read_cached(&["profile", &card.kind], PROFILE_AGE)?
                .parse()
                .ok()
        };
        card.profile = manylane_gpu::test_profile()
            .ok()
            .flatten()
            .or_else(measured);
        card
    }

    /// The profile that has been measured for a device of this kind.
    pub fn known_profile(&self, info: &DeviceInfo) -> Option<Profile> {
        (self.with_profile(KnownGpu::new(DeviceId::CPU, kind(info), 0))).profile
    }

    /// Whether this process has asked the drivers for their GPUs.
    pub fn has_listed(&self) -> bool {
        self.listing.get().is_some()
    }

    /// Returns whether the caller is the first to want the [list](Self::list).
    pub fn start_listing(&self) -> bool {
        !self.is_listing.swap(true, Ordering::Relaxed)
    }

    /// Asks the drivers for their GPUs, once.
    pub fn list(&self) -> Result<(), DeviceError> {
        let test_profile = manylane_gpu::test_profile();
        let has_test_profile = matches!(test_profile, Ok(Some(_)));
        self.listing.get_or_init(|| {
            let (mut known_gpus, mut seconds) = (Vec::<KnownGpu>::new(), BTreeMap::new());
            for api in Api::ALL {
                let (started, has_cuda) = (Instant::now(), !known_gpus.is_empty());
                let mut devices = manylane_gpu::list(api).unwrap_or_default();
                if api == Api::Cuda && !devices.is_empty() && manylane_gpu::nvrtc_status().is_err()
                {
                    devices.clear();
                }
                seconds.insert(api, started.elapsed().as_secs_f64());
                for (index, info) in devices.iter().enumerate() {
                    // OpenCL lists NVIDIA's cards a second time.
                    let is_twin = has_cuda && info.vendor.contains("NVIDIA");
                    if !is_twin && info.is_software == has_test_profile {
                        let name = DeviceId(Some((api, index)));
                        known_gpus.push(self.with_profile(KnownGpu::new(
                            name,
                            kind(info),
                            info.memory_bytes,
                        )));
                    }
                }
            }
            let line =
                |card: &KnownGpu| format!("{}\t{}\t{}", card.name, card.memory_bytes, card.kind);
            if test_profile.is_ok() {
                self.write_cached(
                    &["gpus", &list_key()],
                    &Vec::from_iter(known_gpus.iter().map(line)).join("\n"),
                );
            }
            *lock(self.slot()) = Some(Arc::new(known_gpus));
            seconds
        });
        test_profile.map(drop)
    }

    /// Opens a GPU for `auto`, and measures it unless its kind has been.
    pub fn open_and_calibrate(
        &self,
        name: DeviceId,
        gpu_memory: Option<u64>,
    ) -> Result<Arc<dyn Accelerator>, DeviceError> {
        let gpu = self.open(name)?;
        let _measuring = lock(&self.measuring);
        let known_gpus = self.known_gpus().unwrap_or_default();
        if known_gpus
            .iter()
            .any(|card| card.name == name && card.profile.is_none())
        {
            self.measure(name, gpu_memory)?;
        }
        self.change(|card| card.is_open |= card.name == name);
        Ok(gpu)
    }

    /// Measures a GPU afresh, for every card of its kind and for later processes.
    pub fn measure(&self, name: DeviceId, gpu_memory: Option<u64>) -> Result<Profile, DeviceError> {
        let gpu = self.open(name)?;
        let limit_bytes = gpu.limit(gpu_memory);
        let mut profile = gpu.measure(limit_bytes)?;
        let listing = name.0.and_then(|(api, _)| self.listing.get()?.get(&api));
        profile.open += listing.unwrap_or(&0.0);
        let kind = kind(gpu.info());
        if limit_bytes >= FAIR_ROOM_BYTES.min(gpu.info().memory_bytes / 8) {
            self.write_cached(&["profile", &kind], &profile.to_text());
        }
        self.change(|card| {
            if card.kind == kind {
                card.profile = manylane_gpu::test_profile()
                    .ok()
                    .flatten()
                    .or(Some(profile));
            }
        });
        Ok(profile)
    }

    /// Keeps `auto` away from a GPU for a while.
    pub fn fail(&self, name: DeviceId, error: &DeviceError) {
        self.change(|card| {
            if card.name == name {
                card.failure = Some((Instant::now(), error.to_string()));
            }
        });
    }

    fn change(&self, change: impl FnMut(&mut KnownGpu)) {
        if let Some(known_gpus) = &mut *lock(self.slot()) {
            Arc::make_mut(known_gpus).iter_mut().for_each(change);
        }
    }

    /// The runtime statistics of the kernel that `key` stands for.
    pub fn statistics(&self, key: u64) -> Arc<Mutex<RuntimeStatistics>> {
        let mut all = lock(&self.statistics);
        if all.len() >= MAX_KERNELS && !all.contains_key(&key) {
            all.clear();
        }
        all.entry(key).or_default().clone()
    }

    /// New statistics of the kernel `key` on `card`, with the calibrations that recent processes have saved.
    pub fn load_statistics(&self, key: u64, card: &KnownGpu) -> GpuStatistics {
        let text = self.read_cached(
            &["calibration", &calibration_key(key, card)],
            CALIBRATION_AGE,
        );
        let numbers = text.iter().flat_map(|text| text.split(' '));
        let numbers: Vec<f64> = numbers.filter_map(|number| number.parse().ok()).collect();
        let calibrations = match numbers.as_chunks() {
            (&[streamed, resident], []) => [streamed, resident].map(Calibration::from_numbers),
            _ => Default::default(),
        };
        GpuStatistics {
            calibrations,
            saved: calibrations,
            ..GpuStatistics::default()
        }
    }

    /// Writes the calibrations to the disk cache, if they have changed enough since they were last saved.
    pub fn save_statistics(&self, key: u64, card: &KnownGpu, statistics: &mut GpuStatistics) {
        let mut pairs = statistics.calibrations.iter().zip(&statistics.saved);
        if pairs.any(|(new, old)| new.differs_much_from(old)) {
            statistics.saved = statistics.calibrations;
            let numbers = statistics
                .calibrations
                .into_iter()
                .flat_map(Calibration::to_numbers);
            self.write_cached(
                &["calibration", &calibration_key(key, card)],
                &Vec::from_iter(numbers.map(|number| number.to_string())).join(" "),
            );
        }
    }

    fn write_cached(&self, key: &[&str], text: &str) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        (self.disk_cache).put(key, format!("{}\n{text}", now.as_secs()).as_bytes());
    }

    fn read_cached(&self, key: &[&str], max_age: Duration) -> Option<String> {
        let entry = String::from_utf8(self.disk_cache.get(key)?).ok()?;
        let (when, text) = entry.split_once('\n')?;
        let when = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(when.parse().ok()?))?;
        (when.elapsed().ok()? < max_age).then(|| text.to_owned())
    }
}

fn kind(info: &DeviceInfo) -> String {
    let api = info.name.split(':').next().unwrap_or_default();
    format!("{api} {:?} {:?} {:?}", info.vendor, info.model, info.driver)
}

fn list_key() -> String {
    format!(
        "{:?}",
        Vec::from_iter(LIST_VARIABLES.iter().map(std::env::var_os))
    )
}

fn calibration_key(key: u64, card: &KnownGpu) -> String {
    format!("{key} {} {} {:?}", card.name, card.kind, card.profile)
}
