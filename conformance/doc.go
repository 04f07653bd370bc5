// Package conformance checks that a transport keeps Ferry's contract. It is for
// the author of a driver, in this module or another. For a broker that is
// reached over TCP, the driver's tests need only this:
//
//	func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }
//
//	func TestConformance(t *testing.T) { conformance.Run(t, newHarness) }
//
//	func TestModel(t *testing.T) { conformance.RunModel(t, newHarness) }
//
//	func newHarness(t *testing.T) conformance.Harness {
//		h := conformance.TCP("mybroker://127.0.0.1:4000")
//		h.Lacks = driver.Exchanges | driver.Native
//		return h
//	}
//
// Any other transport fills in a [Harness] itself, with its own way to cut the
// links of one connection.
//
// # Cases
//
// [Run] has one subtest for each behaviour, all through the API that
// applications use. A subtest's name begins with the number of its promise, so
// this runs the cases about retries:
//
//	go test -race -run 'TestConformance/^10_'
//
// A failure states the promise and what was seen instead:
//
//	promise 10 (a retry waits at the broker, and returns intact to its own
//	queue) is broken: the Attempt of a: got 1; want 2
//
// No case is skipped. One that needs a feature that the transport lacks checks
// that it is refused, with messaging.ErrUnsupported and the feature's name.
//
// # The model test
//
// [RunModel] takes random steps on the transport and on a plain reference
// model, which knows what may be delivered and what must be. A failure lists the
// seed and every step. The seed fixes the choices, and the broker's timing may
// still change what there is to choose from.
//
// # What the suite asks of a broker
//
// Cases run twelve at a time on one broker, with names that begin with "cf" and
// a random part. Each deletes its queues and exchanges, unless the transport
// lacks administration. Use a vhost or realm that nothing else uses: one case
// subscribes to every topic, and others need a topic that nobody hears.
//
// A broker may deliver twice after a link is cut, return what a consumer
// handed back in any order, be late with a retry, and let its counts lag. Its
// clock must agree with the client's to within 10 ms.
//
// The suite does not restart a broker, make it block publishers, or wait the
// minute after which an abandoned temporary queue goes. A driver's own tests
// cover those.
package conformance
