// Drives the demo's page in headless Chromium. It needs a debug build of rea.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { chromium } from "playwright-core";

const REA = `${process.env.CARGO_TARGET_DIR ?? "../../../target"}/debug/rea`;

/**
 * @param {import("node:stream").Readable} output
 * @returns {Promise<{ address: string, database: string }>}
 */
async function readInvitation(output) {
  let text = "";
  for await (const line of createInterface({ input: output })) {
    text += `${line}\n`;
    if (line.includes("Ctrl-C")) break;
  }
  return { address: text.match(/http:\S+/)[0], database: text.match(/\S+shop\.db/)[0] };
}

test("the page searches, follows changes, and shows the database's text as text", async (context) => {
  const demo = spawn(REA, ["demo"], { stdio: ["ignore", "pipe", "ignore"] });
  context.after(() => demo.kill());
  const { address, database } = await readInvitation(demo.stdout);
  const browser = await chromium.launch({
    executablePath: execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(),
    args: ["--disable-quic"],
  });
  context.after(() => browser.close());
  const page = await browser.newPage();

  await page.goto(address.split("#")[0]);
  await page.getByText("Add #token=TOKEN").waitFor();
  await page.goto(address);
  await page.getByText("72 of 72 documents match").waitFor();
  assert.ok(!page.url().includes("token"));
  await page.getByRole("button", { name: "Next" }).click();
  await page.getByRole("button", { name: "Previous" }).waitFor();

  await page.getByLabel("Query").fill("绿茶");
  await page.getByText("6 of 72 documents match").waitFor();
  await page.getByLabel("Query").fill("prize:>5");
  await page.getByRole("status").getByText("`price`").waitFor();

  await page.getByLabel("Query").fill("zebra");
  await page.getByText("0 of 72 documents match").waitFor();
  const rename = "UPDATE brand SET name = '<i>Zebra</i>' WHERE id = 1";
  execFileSync("sqlite3", ["-cmd", ".timeout 5000", database, rename]);
  await page.getByText("12 of 72 documents match").waitFor();
  assert.equal(await page.getByText("<i>Zebra</i>").count(), 12);
  assert.equal(await page.locator("main i").count(), 0);
});
