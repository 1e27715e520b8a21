//! The `devices` and `selftest` commands.

use std::io::{self, Write};

use manylane::Devices;
use manylane::hardware::{self, Verdict};
use manylane_shell::Failure;

pub fn devices() -> Result<(), Failure> {
    let mut out = io::stdout();
    for finding in hardware::survey() {
        let names = std::iter::once(finding.name.as_str()).chain(std::iter::repeat(""));
        for (name, detail) in names.zip(&finding.details) {
            writeln!(out, "{name:<10} {detail}")?;
        }
    }
    writeln!(
        out,
        "\nTo use a card that is not listed, install its driver:"
    )?;
    for (maker, advice) in hardware::driver_advice() {
        writeln!(out, "{maker:<10} {advice}")?;
    }
    Ok(())
}

pub fn selftest(devices: &Devices) -> Result<(), Failure> {
    let mut out = io::stdout();
    let mut faulty = Vec::new();
    for device in hardware::chosen(devices) {
        let (mut passed, mut declined, mut failed) = (0, 0, 0);
        match hardware::selftest(device) {
            Err(error) => {
                failed += 1;
                writeln!(
                    out,
                    "{device}: cannot be opened: {}",
                    manylane::message(&error)
                )?;
            }
            Ok(checks) => {
                for (name, verdict) in checks {
                    match verdict {
                        Verdict::Passed => passed += 1,
                        Verdict::Declined(why) => {
                            declined += 1;
                            writeln!(out, "{device}: declined {name}: {why}")?;
                        }
                        Verdict::Failed(why) => {
                            failed += 1;
                            writeln!(out, "{device}: FAILED {name}: {why}")?;
                        }
                    }
                }
                writeln!(
                    out,
                    "{device}: {passed} passed, {declined} declined, {failed} failed"
                )?;
            }
        }
        if failed > 0 {
            faulty.push(device.to_string());
        }
    }
    match faulty.is_empty() {
        true => Ok(()),
        false => Err(Failure::Failed(format!(
            "the self-test failed on {}; see `manylane devices`, and leave it out of --device",
            faulty.join(", ")
        ))),
    }
}
