//! A bar on standard error, if that is a terminal, for a statement that takes over a second.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use manylane::{Progress, Session};

use crate::terminal_table::with_commas;

const DELAY: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(100);
const STEPS: u64 = 1000;

/// The bar that is showing.
static SHOWN: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// Dropping it removes the bar.
pub struct ProgressGuard {
    is_over: Arc<Mutex<bool>>,
    _alive: Sender<()>,
}

impl ProgressGuard {
    /// It has a thread of its own, since the statement's may all be busy.
    pub fn start(session: &Session) -> Option<Self> {
        if !io::stderr().is_terminal() {
            return None;
        }
        let ((alive, ended), is_over) = (mpsc::channel(), Arc::new(Mutex::new(false)));
        let (session, shared) = (session.clone(), is_over.clone());
        let redraw = move || {
            let (started, mut stage) = (Instant::now(), (Instant::now(), false));
            while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                let progress = session.progress();
                if progress.is_surveying != stage.1 {
                    stage = (
                        if stage.1 {
                            Instant::now() - TICK
                        } else {
                            started
                        },
                        progress.is_surveying,
                    );
                }
                let is_over = shared.lock().unwrap_or_else(PoisonError::into_inner);
                if !*is_over && started.elapsed() >= DELAY {
                    draw(&progress, stage.0.elapsed(), started.elapsed());
                }
            }
        };
        std::thread::Builder::new().spawn(redraw).ok()?;
        Some(Self {
            is_over,
            _alive: alive,
        })
    }
}

impl Drop for ProgressGuard {
    fn drop(&mut self) {
        *self.is_over.lock().unwrap_or_else(PoisonError::into_inner) = true;
        clear();
    }
}

/// Removes the bar until it is next drawn.
pub fn clear() {
    if let Some(bar) = SHOWN.lock().unwrap_or_else(PoisonError::into_inner).take() {
        bar.finish_and_clear();
    }
}

fn draw(progress: &Progress, counting: Duration, elapsed: Duration) {
    let devices: Vec<String> = progress.devices.iter().map(ToString::to_string).collect();
    let rate = progress.rows as f64 / counting.as_secs_f64();
    // A narrow terminal cuts off the end.
    let message = format!(
        "{:.0}s  {} rows/s  {}  {} rows",
        elapsed.as_secs_f64(),
        if rate < 1e6 {
            with_commas(rate as u64)
        } else {
            format!("{:.1}M", rate / 1e6)
        },
        match (progress.is_surveying, devices.is_empty()) {
            (true, _) => "finding types".to_owned(),
            (_, true) => "on cpu".to_owned(),
            _ => format!("on {}", devices.join(", ")),
        },
        with_commas(progress.rows),
    );
    let template = match progress.fraction {
        Some(_) => "{percent:>3}% {bar:20} {wide_msg}",
        None => "{spinner} {wide_msg}",
    };
    let mut shown = SHOWN.lock().unwrap_or_else(PoisonError::into_inner);
    let bar = shown.get_or_insert_with(|| ProgressBar::new(STEPS));
    bar.set_style(ProgressStyle::with_template(template).expect("the templates are valid"));
    bar.set_position((progress.fraction.unwrap_or(0.0) * STEPS as f64) as u64);
    bar.set_message(message);
    // At the line's end, the echo of Ctrl-C would wrap, and the bar would stay behind.
    let _ = write!(io::stderr(), "\r");
}
