//! Puts together the part of the library that a module uses.

use std::mem::offset_of;

use gpusafe_uapi::device::Metadata;

use super::{Convention, Library, Used, symbol, template};

/// The part of the library that a module uses.
#[derive(Clone, Debug, Default)]
pub struct Linked {
    /// Declarations and functions, to follow the module's header.
    pub text: String,
    /// See [`crate::ModulePlan::env_symbol`].
    pub env_symbol: Option<String>,
    /// See [`crate::ModulePlan::hits_symbol`].
    pub hits_symbol: Option<String>,
    /// See [`crate::ModulePlan::uses_heap`].
    pub uses_heap: bool,
}

/// A variable or function: its name in the templates, whether it is needed, and its template.
type Part = (&'static str, bool, &'static str);

impl Library {
    /// The text that the calls written so far need, for a module with this many sites.
    pub fn finish(&mut self, sites: usize) -> Linked {
        self.is_linked = true;
        let records = self.frees || self.used.iter().any(|used| used.verdict || used.report);
        let uses_heap = self.mallocs || self.frees;
        let has_env = records
            || uses_heap
            || self.prints
            || self.used.iter().any(|used| used.lookup || used.judge);
        let [standard, deferred] = self.used;
        let cold = [
            ("resolve", standard.lookup),
            ("verdict", standard.verdict),
            ("report", standard.report),
            ("judge", standard.judge),
        ];
        let cold = cold.iter().filter(|(_, used)| *used);
        let cold: Vec<_> = cold
            .map(|(name, _)| {
                format!(
                    "mov.u64 function, {}; st.volatile.u64 [sink], function;",
                    symbol(self.tag, name)
                )
            })
            .collect();

        let mut settings = self.settings(sites);
        settings.push(("cold_functions", cold.join("\n\t")));
        if let Some((declaration, never_returns)) = &self.assertfail {
            settings.push(("assertfail", declaration.clone()));
            settings.push((
                "noreturn",
                if *never_returns { ".noreturn" } else { "" }.into(),
            ));
        }
        let settings: Vec<_> = settings
            .iter()
            .map(|(name, value)| (*name, value.as_str()))
            .collect();
        let variables = [
            ("env", has_env, include_str!("env.ptx")),
            (
                "shared_hints",
                self.shared_lists,
                include_str!("shared/hints.ptx"),
            ),
            ("hits", records, include_str!("hits.ptx")),
        ];
        let others = [
            ("malloc", self.mallocs, include_str!("malloc.ptx")),
            ("free", self.frees, include_str!("free.ptx")),
            ("print", self.prints, include_str!("print.ptx")),
            (
                "assert",
                self.assertfail.is_some(),
                include_str!("assert.ptx"),
            ),
            ("abi", !cold.is_empty(), include_str!("abi.ptx")),
        ];
        let standard = checks(standard, self.frees, self.prints);
        let mut text = String::new();
        for (convention, parts) in [
            (
                Convention::Standard,
                &[&variables[..], &standard, &others].concat()[..],
            ),
            (Convention::Deferred, &checks(deferred, false, false)),
        ] {
            let symbols: Vec<_> = parts
                .iter()
                .map(|&(name, ..)| (name, self.function(name, convention)))
                .collect();
            let symbols: Vec<_> = symbols.iter().map(|(name, own)| (*name, &**own)).collect();
            for (_, _, part) in parts.iter().filter(|(_, needed, _)| *needed) {
                template::expand(&mut text, part, &[&settings, &symbols]);
            }
        }
        Linked {
            text,
            env_symbol: has_env.then(|| self.env.clone()),
            hits_symbol: records.then(|| symbol(self.tag, "hits")),
            uses_heap,
        }
    }

    /// The values that all templates of the library may name.
    pub(super) fn settings(&self, sites: usize) -> Vec<(&'static str, String)> {
        let hits = symbol(self.tag, "hits");
        // Compiled apart and left alone, a function takes more registers than its kernels may have.
        // Before there was a directive for that, weak callees keep it under 64: ptxas cannot
        // then put a caller's registers above theirs.
        let limits = self.relocatable && self.version >= (8, 8);
        let lean = if limits { ".local_maxnreg 32" } else { "" };
        let settings = [
            ("env", &*self.env),
            ("env_space", self.env_space),
            ("hits", &hits),
            ("sites", &sites.max(1).to_string()),
            ("tag", &format!("{:#x}", self.tag)),
            ("host_tables", &self.host(offset_of!(Metadata, tables))),
            ("host_log", &self.host(offset_of!(Metadata, log))),
            ("lean", lean),
            // The library's functions find all that they need in their own module.
            ("own_externs", template::flag(true)),
            ("context", ""),
            ("context_parameters", ""),
            ("weak", if self.relocatable { ".weak " } else { "" }),
            ("system_scope", if self.sm >= 60 { ".sys" } else { "" }),
            (
                "sleeps",
                template::flag(self.sm >= 70 && self.version >= (6, 3)),
            ),
            ("cluster", if self.sm >= 90 { "::cluster" } else { "" }),
            ("shared_lists", template::flag(self.shared_lists)),
            ("uninitialised", template::flag(self.uninitialised)),
            ("permissive", template::flag(self.permissive)),
            ("shared_start", &self.shared_start.to_string()),
            ("unseen_writes", template::flag(self.unseen_writes)),
            ("hints", &self.hints()),
            ("tags", template::flag(self.tags)),
            // The operands of `untag.ptx` where the library itself includes it.
            ("tagged", "address"),
            ("plain", "word"),
        ];
        settings
            .map(|(name, value)| (name, value.to_owned()))
            .into()
    }
}

/// The functions behind cold paths, some of which `free` and `printf` also call.
fn checks(used: Used, frees: bool, prints: bool) -> [Part; 5] {
    let resolves = used.verdict || frees;
    [
        (
            "resolve",
            used.lookup || resolves || prints,
            include_str!("resolve.ptx"),
        ),
        (
            "record",
            resolves || used.report,
            include_str!("record.ptx"),
        ),
        ("report", used.report, include_str!("report.ptx")),
        ("verdict", used.verdict, include_str!("verdict.ptx")),
        ("judge", used.judge, include_str!("unwritten/judge.ptx")),
    ]
}
