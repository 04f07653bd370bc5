package conformance

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"testing"

	"golang.org/x/sync/errgroup"
)

// casesAtOnce is how many cases share the broker at one time. Cases mostly
// wait, so it does not depend on the number of processors.
const casesAtOnce = 12

const defaultSeeds = 12

// A testCase checks one behaviour.
type testCase struct {
	promise promise
	name    string
	check   func(*scene)
}

// String is the name of the case's subtest.
func (c testCase) String() string {
	if c.promise == 0 { // a model case, which finds out what it has broken
		return c.name
	}
	return fmt.Sprintf("%02d_%s", int(c.promise), c.name)
}

// sharedCases are those that may run beside any other.
func sharedCases() []testCase {
	cases := slices.Concat(publishCases, payloadCases, selectCases, exchangeCases, queueCases, adminCases,
		sharingCases, orderCases, settleCases, retryCases, deadLetterCases, attemptCases, fidelityCases,
		nameCases, rpcCases, reconnectCases, closeCases, callbackCases, reportCases, helperCases)
	slices.SortStableFunc(cases, func(a, b testCase) int { return int(a.promise - b.promise) })
	return cases
}

// Run checks a transport against Ferry's contract, in one subtest for each
// behaviour. A subtest's name begins with the number of its promise.
//
// Subtests run concurrently, and each calls newHarness once. They may all
// share one broker: a case makes up its own names and deletes its queues.
func Run(t *testing.T, newHarness func(t *testing.T) Harness) {
	runCases(t, newHarness, sharedCases())
	runCases(t, newHarness, soloCases)
}

// RunModel checks a transport against a reference model, with random
// sequences of publishing, subscribing, settling, closing and cutting links.
// It calls newHarness as [Run] does.
//
// Each seed is a subtest, and a failure lists its steps. It tries the seeds 1
// to 12, or to the number in the environment variable FERRY_MODEL_SEEDS.
func RunModel(t *testing.T, newHarness func(t *testing.T) Harness) {
	seeds, err := strconv.Atoi(cmp.Or(os.Getenv("FERRY_MODEL_SEEDS"), strconv.Itoa(defaultSeeds)))
	if err != nil || seeds < 1 {
		t.Fatalf("conformance: FERRY_MODEL_SEEDS is %q; want a number of seeds, such as 100", os.Getenv("FERRY_MODEL_SEEDS"))
	}
	runCases(t, newHarness, modelCases(seeds))
}

func modelCases(seeds int) []testCase {
	cases := make([]testCase, seeds)
	for i := range cases {
		cases[i] = testCase{name: "Seed" + strconv.Itoa(i+1), check: func(s *scene) { newWalk(s, i+1).run() }}
	}
	return cases
}

func runCases(t *testing.T, newHarness func(t *testing.T) Harness, cases []testCase) {
	var running errgroup.Group
	running.SetLimit(casesAtOnce)
	for _, c := range cases {
		running.Go(func() error {
			t.Run(c.String(), func(t *testing.T) { c.run(t, newHarness(t)) })
			return nil
		})
	}
	_ = running.Wait() // failures go to t
}

func (c testCase) run(t testing.TB, h Harness) {
	s := newScene(t, h, c.promise)
	defer s.strike()
	c.check(s)
}
