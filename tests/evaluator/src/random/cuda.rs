//! Prints kernels as CUDA, so that nvcc's own unrolling and strength reduction shape the PTX.

use super::kernel::*;

const PRELUDE: &str = "struct Pair { char *c; int n3; };
extern __shared__ __align__(16) char dynamic[];
__device__ __noinline__ int peek(char *pointer, int index) { return ((int *)pointer)[index]; }
__device__ int fold(int value) { return value; }
__device__ int fold(int2 value) { return value.x ^ value.y; }
__device__ int fold(int4 value) { return value.x ^ value.y ^ value.z ^ value.w; }
";

const RANK: &str =
    "((blockIdx.y * gridDim.x + blockIdx.x) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x";

impl Kernel {
    /// A translation unit with these kernels, each under its name.
    pub fn to_cuda<'k>(kernels: impl IntoIterator<Item = (&'k str, &'k Self)>) -> String {
        let mut text = format!(
            "{PRELUDE}__device__ __align__(16) int global_array[{MODULE_WORDS}] = {{3, 1, 4}};\n\
             __constant__ __align__(16) int constant_array[{MODULE_WORDS}] = {{1, 5, 9}};\n"
        );
        let ([shared0, shared1], [local0, local1]) = (SHARED_WORDS, LOCAL_WORDS);
        let pointers: String = (0..)
            .zip(POINTERS)
            .map(|(index, (_, start))| format!("char *q{index} = {}; ", array(start)))
            .collect();
        let variables: String = (0..VARIABLES)
            .map(|index| format!("int v{index} = {index}; "))
            .collect();
        for (name, kernel) in kernels {
            text += &format!(
                "extern \"C\" __global__ void {name}(int *out, char *a, char *b, char **table, Pair pair, int n0, int n1, int n2) {{\n\
                 __shared__ __align__(16) int shared0[{shared0}]; __shared__ __align__(16) int shared1[{shared1}];\n\
                 __align__(16) int local0[{local0}] = {{}}; __align__(16) int local1[{local1}] = {{}};\n\
                 char *c = pair.c; int n3 = pair.n3; unsigned hash = 0, noise = threadIdx.x; float product, sum = noise; {variables}{pointers}\n\
                 {}out[{RANK}] = hash * 31 + __float_as_int(sum);\n}}\n",
                statements(&kernel.body, 0)
            );
        }
        text
    }
}

fn statements(all: &[Statement], loops: u32) -> String {
    all.iter().map(|one| statement(one, loops) + "\n").collect()
}

fn statement(statement: &Statement, loops: u32) -> String {
    let guard = |test: &Option<Condition>| {
        test.as_ref()
            .map_or(String::new(), |test| format!("if {} ", condition(test)))
    };
    match statement {
        Statement::Let(variable, value) => format!("v{variable} = {};", number(value)),
        Statement::Point(variable, value) => format!("q{variable} = {};", pointer(value)),
        Statement::Fetch(variable, index) => format!("q{variable} = table[{}];", number(index)),
        Statement::Load(variable, access, test) => {
            format!(
                "{}hash = hash * 31 + (v{variable} = fold({}));",
                guard(test),
                place(access)
            )
        }
        Statement::Store(access, value, test) => {
            format!("{}{}", guard(test), assignment(access, &number(value)))
        }
        Statement::Update(access, value) => assignment(
            access,
            &format!("fold({}) + {}", place(access), number(value)),
        ),
        Statement::AtomicAdd(at, value) => {
            format!("atomicAdd((int *){}, {});", pointer(at), number(value))
        }
        Statement::Call(at, index) => format!(
            "hash = hash * 31 + peek({}, {});",
            pointer(at),
            number(index)
        ),
        Statement::If(test, then, otherwise) => {
            format!(
                "if {} {{\n{}}} else {{\n{}}}",
                condition(test),
                statements(then, loops),
                statements(otherwise, loops)
            )
        }
        Statement::For(repetition) => {
            let Loop {
                start,
                test,
                limit,
                step,
                wide,
                body,
                ..
            } = &**repetition;
            let narrow = if test.signed { "int" } else { "unsigned" };
            let ty = if *wide {
                format!("long {narrow}")
            } else {
                narrow.to_owned()
            };
            let next = repetition
                .advance
                .1
                .replace('A', &format!("i{loops}"))
                .replace('B', "step");
            let [start, limit, step] = [start, limit, step].map(number);
            format!(
                "for ({ty} i{loops} = {narrow}({start}), end = {narrow}({limit}), step = {step}; i{loops} {} end; i{loops} = {next}) {{\n{}}}",
                test.name.1,
                statements(body, loops + 1)
            )
        }
        Statement::Break(test) => format!("if {} break;", condition(test)),
        Statement::Continue(test) => format!("if {} continue;", condition(test)),
        Statement::Return(test) => format!("if {} return;", condition(test)),
        Statement::Multiply(variable) => format!(
            "noise = noise * noise + hash; product = __int_as_float(noise) * __int_as_float(v{variable});"
        ),
        Statement::Accumulate => "sum -= product;".to_owned(),
        Statement::Barrier => "__syncthreads();".to_owned(),
        Statement::Vote(test) => format!(
            "hash = hash * 31 + __ballot_sync(~0u, {});",
            condition(test)
        ),
    }
}

fn place(access: &Access) -> String {
    let ty = ["unsigned char", "short", "int", "int2", "int4"][access.bytes.ilog2() as usize];
    format!("*({ty} *){}", pointer(&access.pointer))
}

fn assignment(access: &Access, value: &str) -> String {
    let whole = match access.bytes {
        8 => "make_int2(value, value)",
        16 => "make_int4(value, value, value, value)",
        _ => "value",
    };
    format!("{{ int value = {value}; {} = {whole}; }}", place(access))
}

fn number(value: &Number) -> String {
    match value {
        Number::Constant(value) => format!("int({value})"),
        Number::Argument(index) => format!("n{index}"),
        Number::Special(_, name) => format!("int({name})"),
        Number::Variable(index) => format!("v{index}"),
        Number::Counter(depth) => format!("int(i{depth})"),
        Number::Binary((_, form), operands) => form
            .replace('A', &number(&operands[0]))
            .replace('B', &number(&operands[1])),
        Number::Select(parts) => format!(
            "({} ? {} : {})",
            condition(&parts.0),
            number(&parts.1),
            number(&parts.2)
        ),
    }
}

fn condition(test: &Condition) -> String {
    match test {
        Condition::Compare(Comparison { name, signed }, a, b) => {
            format!(
                "({}({}) {} {})",
                if *signed { "int" } else { "unsigned" },
                number(a),
                name.1,
                number(b)
            )
        }
        Condition::Join(both, parts) => {
            format!(
                "({} {} {})",
                condition(&parts[0]),
                if *both { "&&" } else { "||" },
                condition(&parts[1])
            )
        }
    }
}

fn array(array: Array) -> String {
    match array {
        Array::Argument(index) => ["a", "b", "c"][index as usize].to_owned(),
        Array::Shared(index) => format!("(char *)shared{index}"),
        Array::DynamicShared => "dynamic".to_owned(),
        Array::Local(index) => format!("(char *)local{index}"),
        Array::Global => "(char *)global_array".to_owned(),
        Array::Constant => "(char *)constant_array".to_owned(),
    }
}

fn pointer(value: &Pointer) -> String {
    match value {
        Pointer::Array(start) => array(*start),
        Pointer::Variable(index) => format!("q{index}"),
        Pointer::Bytes(base, bytes) => format!("({} + {bytes})", pointer(base)),
        Pointer::Element(base, index, stride) => {
            let index = match index {
                Index::Signed(value) => number(value),
                Index::Unsigned(value) => format!("unsigned({})", number(value)),
                Index::Product(a, b) => format!("long({}) * {}", number(a), number(b)),
                Index::Counter(depth) => format!("i{depth}"),
            };
            format!("(char *)((char (*)[{stride}]){} + {index})", pointer(base))
        }
        Pointer::Select(parts) => format!(
            "({} ? {} : {})",
            condition(&parts.0),
            pointer(&parts.1),
            pointer(&parts.2)
        ),
    }
}
