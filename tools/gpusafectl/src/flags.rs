//! The option table as command-line flags.

use std::ffi::{OsStr, OsString};

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use gpusafe_options::{Error, Settings, Shape, Spec, Switch, TABLE};

/// The flags that were given, each with its values in order.
#[derive(Default)]
pub struct Flags(Vec<(&'static Spec, Vec<OsString>)>);

impl Flags {
    /// The settings of the environment, with each flag in place of those of its name.
    pub fn over_environment(&self) -> Result<Settings, Error> {
        let mut settings = Settings::from_env(Switch::from_env()?)?;
        for (spec, values) in &self.0 {
            settings.remove(spec);
            for value in values {
                settings.push(spec, value);
            }
        }
        Ok(settings)
    }

    /// Advice, if `program` looks like the value of a switch, as in memcheck's `--leak-check full`.
    pub fn stray_value(&self, program: &OsStr) -> Option<String> {
        let values = ["on", "off", "full", "no", "1", "0"];
        let value = values.into_iter().find(|value| program == *value)?;
        let (Spec { name, .. }, _) = self.0.iter().find(|(spec, _)| stands_alone(spec))?;
        Some(format!(
            "`{value}` was taken for the program; a switch stands alone, as in `--{name}`, \
             or takes `=off`"
        ))
    }
}

/// Whether the word after this flag is the program, and not its value.
fn stands_alone(spec: &Spec) -> bool {
    matches!(spec.shape, Shape::Switch(_)) && spec.default == Some("off")
}

fn flag(spec: &Spec) -> Arg {
    let mut flag = Arg::new(spec.name)
        .long(spec.name)
        .value_name(spec.placeholder)
        .value_parser(value_parser!(OsString))
        .action(ArgAction::Append)
        .allow_negative_numbers(true)
        .help(spec.help);
    if spec.name.contains('-') {
        flag = flag.alias(spec.name.replace('-', "_"));
    }
    match spec.default {
        _ if stands_alone(spec) => flag
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("on"),
        Some(default) => flag.help(format!("{} [default: {default}]", spec.help)),
        None => flag,
    }
}

impl clap::Args for Flags {
    fn augment_args(command: Command) -> Command {
        command.args(TABLE.iter().map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given =
            |spec: &'static Spec| Some((spec, matches.get_many(spec.name)?.cloned().collect()));
        Ok(Self(TABLE.iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}
