import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  { files: ["search.js"], languageOptions: { globals: globals.browser } },
  { files: ["search.test.js"], languageOptions: { globals: globals.node } },
];
