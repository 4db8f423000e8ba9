//! Sorts a body's statements into declarations and blocks.

use crate::analysis::Analysis;
use crate::flow::BlockId;
use crate::ir::{InstId, Statement};

/// A body with its declarations at the top, and with only the scopes that hold variables.
#[derive(Debug)]
pub(super) struct Outline<'a> {
    /// Registers and variables of the outermost scope.
    pub declarations: Vec<&'a str>,
    /// The other statements of each block.
    pub blocks: Vec<Vec<Statement<'a>>>,
}

impl<'a> Outline<'a> {
    pub fn new(analysis: &Analysis<'_, 'a>) -> Self {
        let Analysis { body, flow, .. } = analysis;
        let needed = needed_braces(&body.statements);
        let mut outline = Self {
            declarations: Vec::new(),
            blocks: vec![Vec::new(); flow.cfg.blocks.len()],
        };
        let (mut depth, mut next) = (0, 0);
        let mut block = BlockId(1);
        for (statement, needed) in body.statements.iter().zip(needed) {
            depth += usize::from(matches!(statement, Statement::Open));
            depth -= usize::from(matches!(statement, Statement::Close));
            match *statement {
                Statement::Registers(text) | Statement::Variables(text, _) if depth == 0 => {
                    outline.declarations.push(text)
                }
                Statement::Registers(_) => {}
                Statement::Open | Statement::Close if !needed => {}
                _ => {
                    // A closing brace stays with the instruction before it.
                    if !matches!(statement, Statement::Close) {
                        block = flow.cfg.block_of(InstId::new(next));
                    }
                    next += usize::from(matches!(statement, Statement::Instruction(_)));
                    outline.blocks[block.index()].push(statement.clone());
                }
            }
        }
        outline
    }
}

/// For each statement, whether it is a brace of a scope that declares a variable.
fn needed_braces(statements: &[Statement<'_>]) -> Vec<bool> {
    let mut needed = vec![false; statements.len()];
    let mut open = Vec::new();
    for (index, statement) in statements.iter().enumerate() {
        match (statement, open.last()) {
            (Statement::Open, _) => open.push(index),
            (Statement::Variables(..), Some(&brace)) => needed[brace] = true,
            (Statement::Close, _) => needed[index] = open.pop().is_some_and(|brace| needed[brace]),
            _ => {}
        }
    }
    needed
}
