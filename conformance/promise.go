package conformance

import "fmt"

// A promise is one of the numbered promises of Ferry's contract.
type promise int

const (
	confirmed promise = iota + 1
	isolated
	waiting
	payload
	atLeastOnce
	durability
	sharing
	ordering
	settling
	retrying
	deadLetters
	attempts
	fidelity
	uniqueNames
	presence
	calls
	reconnecting
	draining
	reporting
	refusing
)

var promiseText = [...]string{
	confirmed:    "nil from Publish means that every queue that the message reaches has it",
	isolated:     "a message with no route is an error, and never fails or hides another",
	waiting:      "Publish waits through an outage, and returns by its deadline",
	payload:      "any bytes are carried, limits are checked, and each side owns its copy",
	atLeastOnce:  "every later matching publish reaches a subscription at least once",
	durability:   "a queue lasts as long as its subscription asked",
	sharing:      "a group shares its messages, and each other subscription gets a copy",
	ordering:     "messages come in the order of publishing, and those of one key one at a time",
	settling:     "only success acknowledges, and the first settlement wins",
	retrying:     "a retry waits at the broker, and returns intact to its own queue",
	deadLetters:  "a message that fails for good is kept as a dead letter",
	attempts:     "a lost link or a shutdown uses up no attempt, and only a poison message is put aside",
	fidelity:     "an expired message is discarded, and any other arrives as it was published",
	uniqueNames:  "a consumer's name is unique while it lives",
	presence:     "Watch reports a name's present state, then each change",
	calls:        "each call gets its own reply or a prompt error",
	reconnecting: "a connection repairs itself, however often its link drops",
	draining:     "Close finishes the work under way, and leaves nothing behind",
	reporting:    "what happens is reported, with no secret",
	refusing:     "what cannot be done is refused, and nothing is ignored",
}

func (p promise) String() string { return fmt.Sprintf("promise %d (%s)", int(p), promiseText[p]) }
