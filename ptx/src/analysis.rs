//! All that is known about one function before its checks are chosen.

use crate::access::Accesses;
use crate::flow::Flow;
use crate::ir::{Body, Function, Module};
use crate::roots::Roots;

/// A function with the results of each analysis.
#[derive(Debug)]
pub struct Analysis<'m, 'a> {
    /// The module around it.
    pub module: &'m Module<'a>,
    /// The function.
    pub function: &'m Function<'a>,
    /// Its code.
    pub body: &'m Body<'a>,
    /// Its control and data flow.
    pub flow: Flow,
    /// Its memory accesses.
    pub accesses: Accesses<'a>,
    /// Where their pointers come from.
    pub roots: Roots,
}

impl<'m, 'a> Analysis<'m, 'a> {
    /// Analyses a function, unless it has no body.
    pub fn new(module: &'m Module<'a>, function: &'m Function<'a>) -> Option<Self> {
        let body = function.body.as_ref()?;
        let flow = Flow::new(body);
        let accesses = Accesses::new(body, &flow.ssa);
        let roots = Roots::new(module, function, body, &flow, &accesses);
        Some(Self {
            module,
            function,
            body,
            flow,
            accesses,
            roots,
        })
    }
}
