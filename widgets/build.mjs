import { build } from "esbuild";

await build({
  entryPoints: ["src/trace.tsx", "src/comparison.tsx", "src/report.tsx"],
  outdir: "../nbext/tracemodel/services/static",
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2022",
  logLevel: "warning",
  banner: { js: "// Built from widgets/src. Includes Preact (MIT) and parts of d3 (ISC)." },
});
