//! The cache on disk, and the self-test and measurements that it spares.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use manylane_kernel::DeviceError;

use super::{case, check};
use crate::self_test::check_kernels;
use crate::testing::{Fault, FaultInjector, Folder, present, test_devices};
use crate::{Api, DiskCache, Profile, open_without_self_test};

fn files(folder: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(folder).unwrap();
    files.map(|file| file.unwrap().path()).collect()
}

#[test]
fn the_least_recently_used_entries_go_and_no_other_file() {
    let folder = Folder::new();
    let (disk_cache, other) = (
        DiskCache::at(folder.path().into(), 3_500),
        folder.junk("notes"),
    );
    for key in ["a", "b", "c"] {
        disk_cache.put(&[key], &[7; 1_000]);
    }
    for file in files(folder.path()) {
        let long_ago = SystemTime::now() - Duration::from_secs(60);
        fs::File::open(file)
            .unwrap()
            .set_modified(long_ago)
            .unwrap();
    }
    assert!(disk_cache.get(&["a"]).and(disk_cache.get(&["c"])).is_some());
    disk_cache.put(&["d"], &[8; 1_000]);
    let kept = ["a", "b", "c", "d"].map(|key| disk_cache.get(&[key]).map(|entry| entry[0]));
    assert_eq!(kept, [Some(7), None, Some(7), Some(8)]);
    assert!(other.exists());
}

#[test]
fn writers_at_once_never_show_a_torn_entry() {
    let folder = Folder::new();
    std::thread::scope(|scope| {
        for writer in 0..4 {
            let disk_cache = DiskCache::at(folder.path().into(), 1 << 20);
            scope.spawn(move || {
                for _ in 0..50 {
                    disk_cache.put(&["key"], &[writer; 20_000]);
                    let entry = disk_cache.get(&["key"]).unwrap();
                    assert_eq!(entry, [entry[0]; 20_000]);
                }
            });
        }
    });
    assert_eq!(files(folder.path()).len(), 1);
}

#[test]
fn a_folder_that_cannot_be_made_is_no_error() {
    let folder = Folder::new();
    let disk_cache = DiskCache::at(folder.junk("file").join("below"), 1 << 20);
    disk_cache.put(&["key"], b"value");
    assert_eq!(disk_cache.get(&["key"]), None);
}

#[test]
fn a_kernel_is_loaded_from_disk_and_rebuilt_if_damaged() {
    let folder = Folder::new();
    let disk_cache = DiskCache::at(folder.path().into(), 1 << 28);
    let run = || {
        let gpu = present(
            "opencl",
            open_without_self_test(Api::OpenCl, 0, &disk_cache, |_| {}),
        )?;
        check(case("reductions of f64"), &*gpu);
        let [file] = &files(folder.path())[..] else {
            panic!("one kernel is one file");
        };
        // Only a file that is written again has another inode.
        let inode = std::os::unix::fs::MetadataExt::ino(&fs::metadata(file).unwrap());
        Some((file.clone(), inode))
    };
    let Some((file, mut inode)) = run() else {
        return;
    };
    assert_eq!(run().unwrap().1, inode);
    let mut flipped = fs::read(&file).unwrap();
    *flipped.last_mut().unwrap() ^= 1;
    for damage in [&flipped[..], &flipped[..flipped.len() / 2], b""] {
        fs::write(&file, damage).unwrap();
        let rebuilt = run().unwrap().1;
        assert_ne!(rebuilt, std::mem::replace(&mut inode, rebuilt));
    }
}

#[test]
fn the_self_test_refuses_wrong_results_and_runs_once() {
    let (Some(injector), folder) = (FaultInjector::new(false), Folder::new()) else {
        return;
    };
    let disk_cache = DiskCache::at(folder.path().into(), 1 << 20);
    let refusal = check_kernels(&*injector.open(Fault::Corrupts).0, &disk_cache);
    assert!(
        matches!(&refusal, Err(DeviceError::Unavailable(why)) if why.contains("failed its self-test")),
        "{refusal:?}"
    );
    assert_eq!(files(folder.path()).len(), 0);
    for runs_kernels in [true, false] {
        let gpu = injector.open(Fault::Once(usize::MAX)).0;
        assert_eq!(check_kernels(&*gpu, &disk_cache), Ok(()));
        assert_eq!(gpu.memory_usage().peak_bytes > 0, runs_kernels);
    }
}

#[test]
fn a_measured_profile_reads_back_and_keeps_to_its_limit() {
    if test_devices().is_empty() {
        return;
    }
    let gpu = super::lesser_device(|_| {}).unwrap();
    let profile = gpu.measure(4 << 20).unwrap();
    let speeds = [
        profile.upload,
        profile.download,
        profile.memory,
        profile.f32,
        profile.f64,
    ];
    assert!(speeds.iter().all(|speed| speed.is_normal()), "{profile:?}");
    assert_eq!(profile.to_text().parse(), Ok(profile));
    assert!(gpu.memory_usage().peak_bytes <= 4 << 20);
    assert_eq!(gpu.memory_usage().len_bytes, 0);
}

#[test]
fn a_profile_is_a_name_with_changes() {
    let profile: Profile = "t4, upload=1e9".parse().unwrap();
    assert_eq!((profile.upload, profile.download), (1e9, 16e9));
    for wrong in ["t5", "upload=fast", "upload=-1", "upload=NaN"] {
        assert!(wrong.parse::<Profile>().unwrap_err().contains(wrong));
    }
}
