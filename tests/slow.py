"""The cases that `make test-slow` runs and `make test` leaves out. Each has a quicker sibling."""

_CASES = {
    "backend/test_budgets.py": {
        "test_a_lower_budget_gives_a_lower_peak_and_is_well_used": ["convolutions", "transformer"],
        "test_inductors_peak_is_within_budget_and_as_reported": ["convolutions", "transformer"],
        "test_an_unreachable_budget_names_a_reachable_one": ["inductor"],
    },
    "backend/test_driver.py": {
        "test_a_graph_is_traced_and_lowered_once_however_many_plans_it_gets": ["inductor"],
        "test_one_trace_serves_two_plans_of_subgraphs_and_of_sizes_from_data": [
            "branching-inductor",
            "picking-inductor",
        ],
    },
    "backend/test_random_loops.py": {"test_a_random_loop": range(4, 16)},
    "backend/test_shapes.py": {
        "test_growing_batches_fit_on_every_step_and_settle": [
            "model2-whole-aten",
            "model3-per_block-inductor",
        ],
        "test_the_bounds_of_mark_dynamic_are_planned_for_if_they_can_be": ["1000000-None"],
        "test_a_hundred_lengths_take_few_compiles": ["whole-8-list", "per_block-30-sorted"],
    },
    "backend/test_steps.py": {
        "test_through_inductor": ["setup0"],
        "test_a_share_and_min_are_of_the_whole_step": ["graph breaks"],
        "test_a_step_that_cannot_fit_gives_the_least_peak_of_all_of_it": ["graph breaks"],
    },
    "chunking/test_coupled_programs.py": {
        "test_micro_batches_are_exact_or_are_not_made": [*range(6, 24, 2), *range(24, 48)]
    },
    "chunking/test_random_programs.py": {"test_on_aten": range(6, 12)},
    "chunking/test_slicing.py": {"test_one_compile_serves_every_length": ["inductor"]},
    "graph/test_random_programs.py": {"test_on_aten": range(7, 25), "test_on_inductor": [102]},
    "offload/test_offload.py": {
        "test_the_planner_offloads_to_get_under_what_recomputing_can_reach": ["inductor"],
        "test_offloading_mixes_with_recomputing": ["inductor"],
    },
    "splitting/test_splitting.py": {
        "test_below_the_sum_of_the_blocks_inputs_some_of_them_are_dropped": [220],
        "test_explain_splits_as_the_backend_does": ["min"],
    },
    "test_trl.py": {
        "test_a_trainer_keeps_the_budget_and_logs_the_same": ["dpo-False-remat first-0"],
    },
}

SLOW = {
    f"tests/{file}::{test}[{case}]"
    for file, tests in _CASES.items()
    for test, cases in tests.items()
    for case in cases
}
