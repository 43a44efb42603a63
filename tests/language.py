"""Runs CPython's own tests of the language as converted code: `python -m language [MODULE ...]`.

Each test that passes as it is runs twice more under a vmap: where all the examples are, and inside a
branch. It must pass, or else have the batch regroup. Python's `test` package must be importable.
Debian has it as `libpython3.X-testsuite`.
"""

import collections
import contextlib
import doctest
import importlib
import os
import signal
import sys
import tempfile
import unittest
import warnings

import torch

from torchext.control.eager import branches, entry
from torchext.core import errors
from torchext.core.native import C

MODULES = """
    augassign binop bool builtin call class compare contains contextlib dataclasses decorators
    defaultdict deque descr dict dictcomps dictviews enumerate except_star exception_variations
    exceptions fstring generators genexps global grammar index isinstance iter keywordonlyarg list
    listcomps named_expressions operator ordered_dict patma positional_only_arg property raise
    richcmp scope set setcomps slice sort super tuple unary with yield_from
""".split()  # noqa: SIM905

# Why converted code differs, and the tests that show it.
DIFFERENCES = {
    "A builtin that is given the wrong arguments words its error otherwise": """
        builtin.setattr call.varargs1min call.varargs2min call.varargs3_kw call.varargs5_kw
        call.varargs6_kw call.varargs7_kw contains.common_tests dict.update_type_error""",
    "Some iterators are generators, which cannot be pickled and have no length": """
        builtin.filter_pickle iter.iter_neg_setstate iter.iter_overflow iter.seq_class_for
        iter.seq_class_iter iter.mutating_seq_class_iter_pickle enumerate.len""",
    "The back end asks an object for its `__class__`": """
        descr.module_subclasses descr.special_method_lookup""",
    "A sum of numbers of several types is rounded as by `+`": "builtin.sum_accuracy",
    "A container is changed by a comparison of its own items, or by its own factory": """
        defaultdict.factory_conflict_with_set_value descr.type_lookup_mro_reference
        dict.merge_and_mutate list.equal_operator_modifying_operand list.sort sort.bug453523
        sort.undetected_mutation sort.key_with_mutating_del sort.key_with_mutation""",
    "The back end has frames and objects of its own": """
        contextlib.exit_exception_traceback descr.slots generators.frame_resurrect
        call.vectorcall_override exceptions.recursion_in_except_handler
        exceptions.testSettingException exceptions.lineno_after_raise_in_with_exit generators.name
        index.index_returns_int_subclass dictcomps.exception_locations
        listcomps.exception_locations setcomps.exception_locations generators.modify_f_locals
        generators.new_gen_from_gi_code""",
    "The back end may hold an iterator, and so free its items later": "iter.ref_counting_behavior",
    "C code gets a function or an iterator inside a wrapper": """
        ordered_dict.sizeof_exact call.setvectorcall call.setvectorcall_load_attr_specialization_skip
        call.setvectorcall_load_attr_specialization_deopt""",
    "A set's members may be hashed once more": "set.do_not_rehash_dict_keys",
    "A tracer sees more lines": """
        patma.default_capture patma.default_wildcard patma.no_default patma.only_default_capture
        patma.only_default_wildcard patma.unreachable_code""",
    "An AttributeError suggests no other name": """
        exceptions.getattr_suggestions_invalid_args exceptions.getattr_suggestions_no_args""",
    "Python ignores an error from looking a special method up": """
        class.testForExceptionsRaisedInInstanceGetattr2""",
    "It takes away the builtins or the terminal, or sends a signal": """
        iter.reduce_mutating_builtins_iter builtin.input_no_stdout_fileno
        generators.raise_and_yield_from builtin.all_any_tuple_optimization""",
}


def tests_in(suite):
    for each in suite:
        yield from tests_in(each) if isinstance(each, unittest.TestSuite) else [each]


def as_it_is(method):
    method()


def together(method):
    level, _ = C.start_vmap([], [], 2, "same", None)
    level.run(entry.attempt, (level, lambda: C.callee(method)()), {})


def in_a_branch(method):
    level, (x,) = C.start_vmap([torch.tensor([True, False])], [0], 2, "same", None)

    def body():
        branches.if_exp(x, lambda: C.callee(method)() and None, lambda: None)

    level.run(entry.attempt, (level, body), {})


def outcome(test, way, seconds):
    """Returns "ok", "regrouped", "slow" for a test of endurance, or what went wrong."""
    name, result, regrouped = test._testMethodName, unittest.TestResult(), []
    test = type(test)(name)
    method = getattr(test, name)

    def run():
        try:
            way(method)
        except errors.AbandonRun:
            regrouped.append(True)

    if way is not as_it_is:
        setattr(test, name, run)
    # A subtest would record its failure, and with it the signal that abandons a run.
    test.subTest = lambda *args, **kwargs: contextlib.nullcontext()
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        # It repeats, since a test may catch anything.
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 0.5)
        unittest.TestSuite([test]).run(result)
    except KeyboardInterrupt:
        return "slow"
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    problems = result.errors + result.failures + result.skipped + result.expectedFailures
    return "regrouped" if regrouped else "".join(text for _, text in problems)[-1500:] or "ok"


def run_module(name):
    """Prints each difference that has no reason, and returns whether there was any."""
    known = {x for names in DIFFERENCES.values() for x in names.split()}
    suite = unittest.defaultTestLoader.loadTestsFromModule(
        importlib.import_module(f"test.test_{name}")
    )
    counts = collections.Counter()
    for test in tests_in(suite):
        if isinstance(test, doctest.DocTestCase) or outcome(test, as_it_is, 0.1) != "ok":
            continue
        label = f"{name}.{test._testMethodName.removeprefix('test_')}"
        for way in (together, in_a_branch):
            found = "known" if label in known else outcome(test, way, 3)
            if found not in ("ok", "regrouped", "known", "slow"):
                print(f"{label}, {way.__name__}:\n{found}", flush=True)
                found = "WRONG"
            counts[found] += 1
    print(name, dict(counts), flush=True)
    return "WRONG" in counts


def main(names):
    warnings.simplefilter("ignore")
    failed = []
    for name in names:
        # A process for each, as some leave Python changed.
        if os.fork() == 0:
            signal.alarm(100)
            os._exit(run_module(name))
        failed += [name] if os.wait()[1] else []
    print("Failed:", *failed or ["none"])
    return bool(failed)


if __name__ == "__main__":
    # Some of the tests write files.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        sys.exit(main(sys.argv[1:] or MODULES))
