"""Every value that outlives a pass: a problem's scalars, and the vectors over its rows and its columns.

A method lists the groups that it uses with `declare_state`. Unless a comment says otherwise, values are in the
solver's units, which `scaling` defines.
"""


class Flag:
    """A Boolean."""


class Working:
    """See `Engine.working`."""


class Double:
    """See `Engine.double`."""


class Wide:
    """See `Engine.wide`."""


class System:
    """See `Engine.system`."""


class Summed:
    """See `system.summed`."""


class Scaling:
    """The problem in the solver's units. All but `theta` and `score` depend only on the set."""

    class Scalars:
        theta: Double  # NaN if it is invalid
        forced_scale: Working  # a magnitude that the rows or bounds force some variable to take
        min_implied_range: Working  # over the free variables
        min_width: Working  # of their boxes
        max_column_norm: Working  # the largest 1-norm of a column, or 1
        term_count: Working  # the nonzero entries of the matrix
        has_rows: Flag  # if not, the minimiser at duals of 0 is the answer

    class Rows:
        b: Double  # as given; infinite for an absent row
        roundoff: Double  # the unit roundoff of the dtype that `b` came in
        scale: Double  # the factor that the row is multiplied by; 0 for an absent row
        max_norm: Double  # of the row, after the columns are scaled
        at_offset: Wide  # `A offset`, unscaled
        fixed_sum: Wide  # the fixed variables' part of that
        exact_max_fixed_term: Double  # their largest term, unscaled
        max_fixed_term: Working  # the same, scaled
        target: Wide  # the right-hand side for `v`
        free_target: Wide  # `b` less the fixed variables' terms
        rhs_magnitude: Working  # `|b|`
        min_entry: Working  # at most 0
        at_lower: Double  # `A lo`
        inverse_slack: Working  # `1 / (target - at_lower)` if no entry is negative, and otherwise 0
        is_inequality: Working  # 1 if the row has a slack
        weighted_one_norm: Working  # of its entries, each over its column's norm weight
        min_relative_entry: Working  # the smallest of those
        min_range_term: Working  # the smallest entry times its variable's implied range
        max_width_term: Working  # the largest entry times its box's width

    class Columns:
        score: Working  # as given
        diagonal: Double  # of the metric
        exact_lower: Double  # as given
        exact_upper: Double
        lower: Working  # the same, rounded
        upper: Working
        lower_rounding: Working  # what that rounding added
        upper_rounding: Working
        offset: Double  # `x = offset + scale * v`
        exact_scale: Double  # 0 for a fixed variable, and NaN for invalid bounds
        scale: Working  # the same, rounded
        inverse_scale: Double  # 0 for a fixed variable
        lo: Working  # the bounds on `v`
        hi: Working
        implied_range: Working  # of `v`, given its box and the rows with no negative entry
        fixed_coupling: Working  # what the offsets add to the metric's gradient


class Conditioning:
    """The tests for errors that the factor misses."""

    class Scalars:
        may_be_ill_conditioned: Flag
        is_testing: Flag
        test_round: Working  # of iterative refinement
        hidden_error: Working

    class Rows:
        min_magnitude: Double  # of the nonzero entries, unscaled
        max_magnitude: Double
        refined_residual: System  # what a solve has left of the residual
        residual_error: Working  # a bound on its rounding error
        search: System  # a right-hand side, and after the solve a direction for the duals
        test_vector: Working  # pseudorandom
        test_residual: Wide
        test_norm: Working  # the 1-norm over the columns with a test weight

    class Columns:
        test_weight: Working  # 0 for a column that cannot move


class SecondOrder:
    """What Newton's and the interior-point method share, with their termination criterion."""

    class Scalars:
        is_running: Flag
        should_step: Flag  # it is running, and not waiting for a termination check
        is_solved: Flag
        is_relaxed: Flag  # a certificate has allowed `b` to move within its tolerance
        iteration_count: Working  # over all stages
        iteration_limit: Working  # the count at which this stage ends
        failed_check_count: Working  # termination checks that made no progress
        error: Working  # at the last check, in units of what is allowed
        best_error: Working  # the last `error` that counted as progress
        violation: Working  # the largest relative residual of a row
        initial_scale: Working  # of `v` at the start
        max_score: Working  # the largest `|z|` at duals of 0, plus a typical one
        max_norm: Working  # the answer's largest entry
        answer_scale: Working  # the same, unless it vanishes
        min_answer_scale: Working  # the scale of an answer that does
        min_depth: Working  # under Shannon's entropy, how far every lower bound is below 0
        min_scale: Working  # the smallest scale of any variable or row
        dual_norm: Working  # the largest `|y|`
        cumulative_step_norm: Working  # of the duals, since `z` was last computed from them
        min_backward_error: Working  # what a problem with no forward error bound may keep
        final_fraction: Working  # of `dy`, which the candidate's duals include

    class Rows:
        y: Wide  # the duals
        dy: System  # a right-hand side, and after the solve the Newton or predictor step
        step: System  # the step that `y` takes
        dual_regularization: Working  # added to the row's pivot
        max_term: Working  # the largest `|A_ij x_j|`
        tolerance_scale: Working  # what `tol` is relative to
        potential_scale: Working  # the scale that the row's variables could give it
        residual: Wide  # `b - A x`
        slack_term: Working  # the slack's part of `A x`
        slack_z: Working  # an inactive slack's reduced score
        rounding: Working  # what rounding `x` adds to `A x`
        underflow: Working  # how much a float32 underflow of `x` could add, for each unit
        relative_terms: Working  # the row's terms, as a fraction of `tolerance_scale`
        max_harmless_term: Working  # the largest term that moves no other row by more than its scale
        correction: System  # the residual, and after the solve the dual step that removes it
        perturbed_dy: System  # the dual step that absorbs a perturbation of `z`
        secant_weight: Working  # `A diag(secant_weight) A'` on the diagonal
        dual: Double  # the result, in the user's units

    class Columns:
        p: Working  # `v - lo`
        q: Working  # `hi - v`
        x: Working  # the candidate, in the user's units
        x_rounding: Working  # what the working precision added to it
        reduced: Working  # its reduced score
        inverse_hessian: Working  # the diagonal: its derivative by that
        distance: Working  # from the candidate to the iterate
        dual_residual: Working  # of an unregularised column
        perturbation_0: Working  # estimates of the error in `z`
        perturbation_1: Working
        z_error: Working  # a bound on that error
        interval_width: Working  # how far `v` moves over `z +- z_error`
        secant_weight: Working  # that over `z_error`, or the weight if it is larger


class Newton:
    class Scalars:
        continuation: Working  # the factor on the scores, which grows to 1
        mask_threshold: Working  # a scaled score of this magnitude or more is a mask
        mean_score: Working  # the mean magnitude of the others
        is_threshold_rising: Flag
        capped_fraction: Working  # of its weight, which a variable at a Shannon upper bound keeps
        has_homogeneous_rows: Flag  # some row's scale must follow its terms
        starts_forced: Flag  # at the set's centre, the rows force a variable to a bound
        is_one_shift: Flag  # there is one row, with no negative entry
        row_overlap: Working  # the largest sum of a column's entries in such rows

    class Rows:
        centre_y: Double  # the duals for scores of 0
        start_residual: Wide  # `target - A at_zero`
        range_scale: Working  # the largest term that a variable's range allows
        current_scale: Working  # the same at the iterate, for a homogeneous row
        one_norm: Working  # of the entries, over the row's slack
        sum: Summed  # accumulates the right-hand side

    class Columns:
        z: Working  # the reduced score
        primal_rhs: Working  # `z - f'`; before the first iteration, the warm start's reduced score
        range_scale: Working  # the implied range, or `initial_scale` if that is infinite
        inverse_range: Working
        at_zero: Working  # the `v` that is nearest to `x = 0`
        centre_z: Working  # `z`, `p` and `q` for scores of 0
        centre_p: Working
        centre_q: Working


class InteriorPoint:
    class Scalars:
        score_scale: Working  # a typical `|z|`
        bound_count: Working  # the terms in the duality gap
        step_length: Working  # of the pending step
        stalled_iteration_count: Working  # since any of the next four fell
        best_gap: Working
        best_move: Working
        best_residual: Working
        best_growth: Working  # the inverse of the duals' norm
        certificate_strength: Working  # a lower bound on the rows' violation, in units of their tolerance
        ray_cutoff: Working  # of a ray's largest entry: smaller ones are dropped
        has_auxiliary: Flag  # some unregularised column is no slack

    class Rows:
        earlier_y: Double  # the warm start's duals
        slack: Working  # what the first iterate leaves for the slacks
        cumulative_step_norm: Working  # of this dual
        centring: System  # the corrector's right-hand side for a unit barrier, and then the corrector
        second_order: System  # the other part of that right-hand side
        trial: Working  # the ray under test
        ray: Double  # the strongest certificate
        positive_part: Working  # the terms of the columns that can grow at no cost
        negative_part: Working

    class Columns:
        v: Working  # the iterate
        z: System  # the reduced score
        s: Working  # the multiplier of the lower bound
        w: Working  # and of the upper bound
        weight: Working  # the inverse Hessian's diagonal, barrier included; after the corrector, the step of `s`
        dv: Working  # `z - f'`, and after the solve the step of `v`
        dz: System
        dw: Working
        removable: Working  # such a column's distance to its bound, in the user's units


class Semidefinite:
    """What the interior-point method adds for such a metric."""

    class Scalars:
        is_semidefinite: Flag  # some free column has a semidefinite metric
        is_unbounded: Flag
        null_eigenvalue: Working  # see `Problem`
        linear_scale: Working  # a typical `v` of the scored columns with no curvature, or 0 if there are none
        linear_curvature: Working  # the factor on their primal regularisation
        min_score: Working  # the smallest `|z|` at duals of 0 that is not negligible, or 0
        dual_error: Working  # the largest relative dual residual
        previous_dual_error: Working
        best_dual_error: Working

    class Rows:
        trial_terms: Working  # `|A| |trial|`

    class Columns:
        trial: Working  # the direction under test
        ray: Working  # the certificate, in the user's units


class Refinement:
    """A derivative's linear solve. Its rows are scaled, and its columns are not."""

    class Scalars:
        is_running: Flag
        is_solved: Flag
        can_resolve: Flag  # the weights suit this precision
        iteration_count: Working
        correction: Working  # the norm of the last one
        input_norm: Working  # of `direction`
        target_norm: Working
        input_error: Working  # the step that rounding the input would cause
        max_weight: Working  # the largest finite weight, times its column's squared norm
        min_column_norm: Working

    class Rows:
        b: Double  # infinite for an absent row
        scale: Double  # the factor that the row is multiplied by
        one: Working
        given_target: Double
        target: System  # the same, scaled
        y: System  # the scaled multiplier, negated
        dy: System  # a right-hand side, and after the solve the correction to `y`
        dual_regularization: Working  # added to the row's pivot
        sum: Summed  # `target - A step`
        column_rhs: System  # the dual residuals' part of the right-hand side
        one_norm: Working  # `|A| |step|`
        is_inactive: Working  # positive if a free slack makes the multiplier 0
        multiplier: Double  # the result

    class Columns:
        true_weight: Working  # as given; infinite for a free unregularised column
        weight: Working  # as in the factor
        max_norm: Working  # of the column
        box_lower: Working
        box_upper: Working
        direction: Working  # the input; in float64, finally the result
        step: System
        correction: System  # the last change in `step`
        dual_residual: System


class NullSpace:
    class Scalars:
        is_filtering: Flag
        filter_count: Working
        null_norm: Working

    class Rows:
        null_part: System  # the primal residual that goes with the columns' one

    class Columns:
        null_part: System  # of `dual_residual`; it converges to the component in the null space


class Probe:
    """The test of whether the weights decide a derivative's multiplier."""

    class Scalars:
        rounds: Working  # of refinement
        error: Working  # in units of what is allowed

    class Rows:
        given_probe: Double  # `u`; infinite for an absent row
        probe_size: Working  # the same, with 0 for such a row
        probe: System
        probe_rhs: Summed  # the right-hand side for the direction `A'u`
        recovered_probe: System
        probe_error: System  # `u` less that


class Answer:
    """A solve's result, in the user's units."""

    class Scalars:
        theta: Double

    class Columns:
        lower: Double
        upper: Double
        diagonal: Double  # of the metric
        softness: Double  # its inverse
        reduced: Working  # see `Result`
        weight: Working


class Floor:
    class Rows:
        weight: Double  # `A diag(weight) A'` on the diagonal
        one_norm: Double  # `|A| |x|`
        interior_norm: Double  # the same for each variable's distance from saturation
        inverse_weight: Double
        limit: Double  # `b`
        is_present: Working  # 1 if that is finite

    class Columns:
        can_move: Working  # 1 unless the variable is fixed or masked
        distance: Double  # from leaving its bound
        interior_weight: Double  # its weight well inside its box
        overshoot: Double  # the same, signed; for an unregularised column, `theta` times its reduced score
        link_proximity: Working  # the fraction of the floor that an auxiliary variable gets


class Crossover:
    """The search for slacks whose multipliers can vanish."""

    class Scalars:
        is_running: Flag
        iteration_count: Working

    class Rows:
        one: Double
        dy: System  # a right-hand side, and after the solve the dual step
        dual_regularization: Working

    class Columns:
        is_active_slack: Working  # 1 for an unregularised column with one row and an active bound, such as an excess
        multiplier: Double  # of the active bound
        multiplier_gain: Double  # its derivative by the reduced score; 0 for a fixed column
        target: Working  # the fraction of a slack's multiplier that a step should remove
        decrease: Working  # the fraction that it does
        is_released: Working  # 1 if a slack's multiplier has vanished


class Gradients:
    class Rows:
        dual: Double
        multiplier: Double  # from the derivative's solve
        floored: Double  # the same with the floored weights
        change: Double  # their difference

    class Columns:
        x: Double
        direction: Working  # the gradient of the loss by `x`
        step: Working  # from the derivative's solve
        floored_weight: Double
        change_term: Double  # see `floor_shows`
        force_term: Double
        grad_theta: Double  # the gradients
        grad_lower: Double
        grad_upper: Double


class Apdagd:
    """The paper's names, for variables scaled to [0, 1]."""

    class Scalars:
        is_running: Flag
        was_accepted: Flag  # the last step
        status: Working
        iteration_count: Working
        iteration_limit: Working
        next_search: Working  # the iteration of the next search for a certificate
        theta: Working
        smoothness: Working  # the estimate `M` of the gradient's Lipschitz constant
        beta: Working  # the sum of the step sizes

    class Rows:
        exact_b: Double
        b: Working
        one: Double
        eta: Working  # the duals
        zeta: Working  # the momentum sequence
        middle: Working  # the point between them
        gradient: Working  # there
        sum: Summed  # accumulates `A x - b`
        residual: Working  # the running `A mean - b`
        ray: Working  # the certificate under test

    class Columns:
        first_z: Working  # the reduced score at duals of 0
        z: Working  # at `middle`
        position: Working  # its sigmoid
        mean: Working  # the weighted mean of those, which is the answer


class FailedSample:
    """In the user's units."""

    class Rows:
        rhs: Double
        zero: Double

    class Columns:
        scores: Double
        x: Double
        lower: Double
        upper: Double
        diagonal: Double  # of the metric
        fixed_lower: Double  # the bounds, with those of an infinite score made equal
        fixed_upper: Double
        zero: Double
