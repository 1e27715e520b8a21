//! [`Cpu`] as a [`Device`].

use std::sync::Arc;

use manylane_kernel::{Device, DeviceError, Kernel, Program, Runner, Scalar, Table};

use crate::Cpu;
use crate::runner::TileRunner;

impl Device for Cpu {
    fn name(&self) -> &str {
        "cpu"
    }

    /// A run costs next to nothing, so there is no reason to wait for more rows.
    fn morsel_rows(&self) -> usize {
        1
    }

    fn compile(&self, kernel: &Kernel) -> Result<Arc<dyn Program>, DeviceError> {
        Ok(Arc::new(CpuProgram {
            cpu: *self,
            kernel: kernel.clone(),
        }))
    }
}

/// Planning takes microseconds, so it waits for the arguments and treats them as constants.
#[derive(Debug)]
struct CpuProgram {
    cpu: Cpu,
    kernel: Kernel,
}

impl Program for CpuProgram {
    fn start_with(
        self: Arc<Self>,
        arguments: &[Scalar],
        tables: &[Table],
    ) -> Result<Box<dyn Runner>, DeviceError> {
        if !self.kernel.takes(arguments, tables) {
            let message = "cpu: the arguments or tables do not fit the kernel";
            return Err(DeviceError::Failed(message.to_owned()));
        }
        let (kernel, reports_kept) = (self.kernel.bind(arguments), self.kernel.reports_kept());
        Ok(Box::new(TileRunner::new(
            kernel,
            tables,
            reports_kept,
            self.cpu,
        )))
    }
}
