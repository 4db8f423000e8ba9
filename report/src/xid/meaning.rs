//! What each Xid means, where its cause most likely lies, and what to do about it.

use serde::Serialize;

use super::Xid;
use Blame::{Aftermath, Application, Driver, Hardware, Unknown};

crate::keywords! {
    /// Where the cause of an Xid most likely lies.
    Blame {
        /// In the program that was running.
        Application = "application",
        /// In the GPU, its memory, its links or its power.
        Hardware = "hardware",
        /// In the driver or the GPU's firmware.
        Driver = "driver",
        /// In an earlier event, of which this Xid only reports the clean-up.
        Aftermath = "aftermath",
        /// The number alone does not tell.
        Unknown = "unknown",
    }
}

/// The explanation of an Xid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Meaning {
    /// What happened, in a few words.
    pub title: &'static str,
    /// Whose fault it probably is.
    pub blame: Blame,
    /// What to do.
    pub advice: &'static str,
}

const DEBUG: &str = "Run the program with `gpusafectl run` to find the kernel and the line. \
    Suspect the GPU only if unrelated programs fail on this one alone.";
const RESTART: &str = "Start the job again. If that keeps happening, reset the GPU and update the \
    driver; if on this GPU alone, run its diagnostics (dcgmi diag -r 3).";
const RESET: &str = "Drain the GPU and reset it (nvidia-smi -r), or reboot. If it happens again, \
    run its diagnostics (dcgmi diag -r 3).";
const FIRMWARE: &str = "Reset the GPU (nvidia-smi -r), or power-cycle the machine. If it happens \
    again, update the driver and send NVIDIA the output of nvidia-bug-report.sh.";
const REPLACE: &str =
    "Take the GPU out of service, reset it, and ask the vendor about replacing it.";
const RESET_LATER: &str = "Jobs can go on. Reset the GPU when it is next idle, so that the repair \
    takes effect.";
const BUS: &str = "Check the GPU's seating, riser and power cables, and look for PCIe (AER) errors \
    in this log. Then start the job again.";
const LINK: &str = "Reset the GPUs that share the link, or reboot. If it happens again, check \
    `nvidia-smi nvlink -e`, the fabric manager's log and the connectors.";

macro_rules! meanings {
    ($($numbers:pat => $blame:ident, $title:literal, $advice:expr;)*) => {
        impl Xid {
            /// The explanation of this Xid's number.
            pub fn meaning(&self) -> &'static Meaning {
                match self.xid {
                    $($numbers => &Meaning { title: $title, blame: $blame, advice: $advice },)*
                }
            }
        }
    };
}

meanings! {
    8 => Unknown, "the GPU stopped processing",
        "A kernel ran past the watchdog of a GPU with a display, or the GPU hung. Shorten the \
         kernel; if none runs long, check the GPU's temperature and update the driver.";
    14 | 23 | 87 => Aftermath, "a note from the driver's diagnostics",
        "This reports no fault. Act on any other Xid near it.";
    16 | 19 | 81 => Driver, "display engine error", RESTART;
    20..=22 | 27..=29 | 34..=36 | 42 => Unknown, "video engine error", RESTART;
    11 | 25 => Application, "invalid command stream", DEBUG;
    13 => Application, "a kernel made an illegal access or ran an illegal instruction", DEBUG;
    31 => Application, "GPU memory page fault", DEBUG;
    32 | 80 => Hardware, "commands were corrupted on their way to the GPU", BUS;
    33 => Unknown, "security engine error", RESTART;
    38 | 61 | 62 => Driver, "the GPU's firmware stopped", FIRMWARE;
    39..=41 | 70..=72 | 75..=77 | 85 | 126..=135 => Unknown, "copy engine error", RESTART;
    43 => Application, "the GPU stopped a program's work after its fault",
        "The GPU is healthy. An Xid just before this one may name the fault; to find the kernel \
         and the line, run the program with `gpusafectl run`.";
    44 => Driver, "fault during a context switch", RESTART;
    45 | 174 => Aftermath, "a program's work was removed from the GPU",
        "Act on the Xid before this one. Alone, it means that a program was killed or the GPU \
         was reset, and needs nothing.";
    47 | 65 | 73 | 142 => Unknown, "video encoder error", RESTART;
    48 => Hardware, "uncorrectable (double-bit) ECC error", RESET;
    54 => Hardware, "auxiliary power is not connected", BUS;
    56 | 57 => Driver, "display engine or memory interface error", RESTART;
    58 => Hardware, "unstable GPU memory", RESET;
    59 | 60 | 169 => Driver, "a microcontroller of the GPU failed", FIRMWARE;
    63 | 156 | 160 => Hardware, "a faulty part of the GPU or its memory was retired", RESET_LATER;
    64 | 157 | 161 => Hardware, "a faulty part of the GPU or its memory could not be retired", REPLACE;
    68 | 83 | 84 | 88 | 89 | 96..=98 => Unknown, "video decoder error", RESTART;
    69 => Driver, "the graphics engine refused a command", RESTART;
    74 | 136 | 144..=150 | 155 => Hardware, "NVLink error", LINK;
    78 => Driver, "a virtual GPU failed to start",
        "Check that the drivers of the host and the guest are compatible.";
    79 => Hardware, "the GPU has fallen off the bus",
        "Drain the machine and power-cycle it. Check the GPU's power, cooling and seating, and \
         look for PCIe (AER) errors in this log.";
    82 | 99..=105 => Unknown, "JPEG decoder error", RESTART;
    86 | 139 => Unknown, "optical flow engine error", RESTART;
    90 => Hardware, "error in the GPU's L2 cache", RESET;
    92 => Hardware, "high rate of corrected (single-bit) ECC errors",
        "Results are still right. Watch `nvidia-smi -q -d ECC`, and run the GPU's diagnostics \
         (dcgmi diag -r 3) when it is next idle.";
    93 | 125 => Hardware, "the GPU's InfoROM is worn or damaged",
        "Jobs can go on. Ask the vendor about repairing the InfoROM.";
    94 => Hardware, "uncorrectable ECC error, contained to one program",
        "Start that program again; others are unharmed. Reset the GPU when it is next idle.";
    95 | 140 => Hardware, "uncorrectable ECC error that was not contained", RESET;
    108 => Unknown, "an address on a peer GPU could not be translated", RESTART;
    109 => Unknown, "a context switch timed out", RESTART;
    110 => Hardware, "security fault",
        "Undo recent changes to the hardware and power-cycle the machine. If it happens again, \
         ask the vendor.";
    119 | 120 => Driver, "the GPU's system processor (GSP) failed or did not answer", FIRMWARE;
    121 => Hardware, "corrected errors on the link to the CPU", RESET_LATER;
    122..=124 => Hardware, "the GPU's flash memory could not be read or written", RESET;
    137 => Application, "illegal access to a peer GPU's memory over NVLink", DEBUG;
    138 => Unknown, "deep learning accelerator error", RESTART;
    141 => Unknown, "an error in the GPU's fast path for work", RESTART;
    143 => Hardware, "the GPU failed to initialise", RESET;
    151 => Driver, "the keys of confidential computing could not be rotated",
        "Restart the virtual machine. If it happens again, update the driver.";
    154 => Aftermath, "the driver asks for a recovery action",
        "Do what the message names (reset, drain or reboot). The Xid before this one is the cause.";
    158 => Unknown, "a fatal timeout in the GPU", RESET;
    159 => Hardware, "a request on the link to the CPU failed", RESTART;
    162 | 163 => Hardware, "the circuit that smooths the GPU's power draw went off or came back",
        "Jobs can go on. Check the GPU's cooling, and that the supply can take swings of load.";
    164 | 165 => Hardware, "the circuit that smooths the GPU's power draw is wearing out",
        "Jobs can go on. If the site needs power smoothing, ask the vendor about a replacement.";
    166 | 170 => Hardware, "error on an encrypted NVLink", LINK;
    167 => Hardware, "a fatal timeout on the PCIe bus", BUS;
    168 => Hardware, "the GPU has less memory than it should", RESET;
    171 | 172 => Hardware, "uncorrectable error in the GPU's memory or caches", RESET;
    173 => Hardware, "the link to the CPU failed", RESET;
    175 => Hardware, "the GPU's memory system stopped answering", RESET;
    176 => Hardware, "a fault from corrected errors on the PCIe bus", BUS;
    _ => Unknown, "an exception that gpusafe has no explanation for",
        "Look the number up in NVIDIA's Xid catalog: https://docs.nvidia.com/deploy/xid-errors/";
}
