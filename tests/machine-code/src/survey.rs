//! Rewrites many kernels, and has nvdisasm judge the decoder and the result.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gpusafe_container::Cubin;
use gpusafe_plan::Counts;
use gpusafe_sass::isa::{Arch, Word};
use gpusafe_sass::{Offline, Options, Refusal, Rewritten};
use object::{Object, ObjectSection};
use rustc_hash::FxHashSet;

use crate::{agreement, nvdisasm};

/// nvdisasm is given so many instructions at a time.
const BATCH: usize = 1 << 16;

/// Adds checks to a kernel that is not going to run.
pub fn rewrite(cubin: &[u8], sm: u32, kernel: &str) -> Result<Rewritten, Refusal> {
    gpusafe_sass::rewrite(cubin, sm, kernel, &Options::default(), &mut Offline)
}

/// What has been seen of the code for one kind of GPU.
#[derive(Default)]
pub struct Survey {
    /// What the kernels are rewritten with.
    pub options: Options,
    /// Kernels that were rewritten.
    pub rewritten: u32,
    /// Those among them with accesses that have no check.
    pub partial: u32,
    /// Their accesses.
    pub counts: Vec<Counts>,
    /// The other kernels, by the reason.
    pub refused: BTreeMap<String, u32>,
    /// Where nvdisasm disagrees: one case for each instruction's name.
    pub complaints: BTreeMap<String, String>,
    times: Vec<Duration>,
    /// The instructions that nvdisasm has been or will be given.
    seen: FxHashSet<Word>,
    waiting: Vec<Word>,
}

impl Survey {
    /// Takes the kernels of `cubin` that are `wanted`. nvdisasm gets each new instruction of theirs,
    /// old or added, and the whole file of those that are wanted as `Some(true)`.
    pub fn add(
        &mut self,
        cubin: &[u8],
        mut wanted: impl FnMut(&str) -> Option<bool>,
    ) -> Result<()> {
        let parsed = Cubin::parse(cubin)?;
        let sm = parsed.target().sm;
        for kernel in parsed.kernels()? {
            let Some(as_file) = wanted(&kernel.name) else {
                continue;
            };
            let start = Instant::now();
            match gpusafe_sass::rewrite(cubin, sm, &kernel.name, &self.options, &mut Offline) {
                Ok(Rewritten { cubin, plan, .. }) => {
                    self.times.push(start.elapsed());
                    self.rewritten += 1;
                    self.partial += u32::from(plan.counts.unchecked > 0);
                    self.counts.push(plan.counts);
                    self.queue(&cubin, &kernel.name, sm)?;
                    if let Some(Err(error)) = as_file.then(|| nvdisasm::cubin(&cubin)) {
                        self.complaints.insert(kernel.name, error.to_string());
                    }
                }
                Err(refusal) => {
                    *self.refused.entry(refusal.to_string()).or_default() += 1;
                    if matches!(refusal, Refusal::Unknown(_)) {
                        self.queue(cubin, &kernel.name, sm)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn queue(&mut self, cubin: &[u8], kernel: &str, sm: u32) -> Result<()> {
        let file = object::File::parse(cubin)?;
        let code = file
            .section_by_name(&format!(".text.{kernel}"))
            .context("no code")?
            .data()?;
        let words = code
            .as_chunks()
            .0
            .iter()
            .map(|&word| Word(u128::from_le_bytes(word)));
        self.waiting
            .extend(words.filter(|&word| self.seen.insert(word)));
        if self.waiting.len() >= BATCH {
            self.finish(sm)
        } else {
            Ok(())
        }
    }

    /// Has nvdisasm judge the instructions that are left.
    pub fn finish(&mut self, sm: u32) -> Result<()> {
        let (words, arch) = (
            std::mem::take(&mut self.waiting),
            Arch::of(sm).context("no such GPU")?,
        );
        if words.is_empty() {
            return Ok(());
        }
        for (index, (&word, text)) in words.iter().zip(nvdisasm::words(&words, sm)?).enumerate() {
            if let Err(error) = agreement::compare(word, arch, index, &text) {
                let name = text
                    .split([' ', '.'])
                    .find(|word| !word.starts_with('@'))
                    .unwrap_or_default();
                self.complaints
                    .entry(name.into())
                    .or_insert_with(|| format!("{:032x} {text}: {error}", word.0));
            }
        }
        Ok(())
    }
}

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Counts {
            safe,
            checked,
            unchecked,
            ..
        } = self.counts.iter().copied().sum();
        writeln!(
            f,
            "{} kernels rewritten, {} of them with unchecked accesses",
            self.rewritten, self.partial
        )?;
        writeln!(
            f,
            "accesses: {checked} checked, {safe} safe, {unchecked} unchecked"
        )?;
        let mut times = self.times.clone();
        times.sort();
        let [median, most, all] = [50, 99, 100].map(|share| {
            times
                .get(times.len().saturating_sub(1) * share / 100)
                .copied()
                .unwrap_or_default()
        });
        writeln!(
            f,
            "time for one: {median:.1?} in the median, {most:.1?} for 99%, {all:.1?} at most"
        )?;
        for (reason, count) in &self.refused {
            writeln!(f, "{count} left unchanged: {reason}")?;
        }
        writeln!(
            f,
            "{} distinct instructions, {} kinds of disagreement with nvdisasm",
            self.seen.len(),
            self.complaints.len()
        )?;
        self.complaints
            .values()
            .try_for_each(|complaint| writeln!(f, "  {complaint}"))
    }
}
