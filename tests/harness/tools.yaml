tools:
  - class_name: harness.agents.Tally
    config: {type: native}
    tool_schema:
      type: function
      function:
        name: add
        description: Add to the tally.
        parameters:
          type: object
          properties:
            amount: {type: integer}
          required: [amount]
