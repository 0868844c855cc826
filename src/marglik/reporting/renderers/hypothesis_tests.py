"""The renderers of the classes in `marglik.hypothesis_tests`."""

RENDERERS = {
    "ParameterTest": {
        "conclusion": "text.hypothesis_tests:format_parameter_conclusion",
        "tables": "text.hypothesis_tests:render_parameter_tables",
        "json_fields": "text.hypothesis_tests:serialize_parameter_test",
        "page_labels": "text.hypothesis_tests:get_parameter_labels",
        "figure": "plots.hypothesis_tests:plot_parameter",
    },
    "ContingencyTest": {
        "conclusion": "text.hypothesis_tests:format_contingency_conclusion",
        "tables": "text.hypothesis_tests:render_contingency_tables",
        "json_fields": "text.hypothesis_tests:serialize_contingency_test",
        "page_labels": "text.hypothesis_tests:get_contingency_labels",
        "figure": "plots.hypothesis_tests:plot_contingency",
    },
}
