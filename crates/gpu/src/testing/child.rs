//! Runs a test again in a process of its own. Libraries load once in a process, and read its
//! environment as they do.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, process, thread};

const MARKER: &str = "MANYLANE_TEST_CHILD";

/// The calling test, about to be run again. A test may have only one.
pub struct Child(Command);

impl Default for Child {
    fn default() -> Self {
        Self::new()
    }
}

impl Child {
    pub fn new() -> Self {
        Self(Command::new(env::current_exe().unwrap()))
    }

    /// As an argument of another program.
    pub fn under(mut program: Command) -> Self {
        program.arg(env::current_exe().unwrap());
        Self(program)
    }

    pub fn is_this_process() -> bool {
        env::var_os(MARKER).is_some()
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.0.env_remove(name);
        self
    }

    /// The child runs `body` and gets `None`. The parent checks that it passed, and gets what it
    /// wrote to standard error.
    pub fn run(mut self, body: impl FnOnce()) -> Option<String> {
        if Self::is_this_process() {
            body();
            return None;
        }
        let thread = thread::current();
        let test = thread
            .name()
            .expect("the harness names a test's thread after it");
        let output = self
            .0
            .args(["--exact", test])
            .env(MARKER, "1")
            .output()
            .unwrap();
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        let passed = output.status.success() && stdout.contains(" 1 passed;");
        assert!(
            passed,
            "the child ended with {}\n{stdout}\n{stderr}",
            output.status
        );
        Some(stderr.into_owned())
    }
}

/// A new folder, which is removed when this is dropped.
pub struct Folder(PathBuf);

impl Default for Folder {
    fn default() -> Self {
        Self::new()
    }
}

impl Folder {
    pub fn new() -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let path = env::temp_dir().join(format!("manylane-gpu-{}-{number}", process::id()));
        fs::create_dir_all(&path).unwrap();
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Writes a file that is no library, and the folders above it.
    pub fn junk(&self, name: &str) -> PathBuf {
        let path = self.0.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, "not a library\n".repeat(20)).unwrap();
        path
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
