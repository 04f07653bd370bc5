package compat

import (
	"bytes"
	"encoding/json"
	"strconv"

	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// A fidelity says what is left of a body once JavaScript has parsed it as JSON
// and written it again, as the server does. It errs toward the worse.
type fidelity uint8

const (
	verbatim  fidelity = iota // the same bytes
	respelled                 // the same value
	altered                   // another value, or it is not JSON
)

// maxValueDepth keeps a value well within what a server's recursion can take.
const maxValueDepth = 32

func fidelityOf(body []byte) fidelity {
	if sio.Check(body, maxValueDepth) != nil {
		return altered
	}
	value := bytes.TrimSpace(body)
	return max(valueFidelity(value), respelledIf(len(value) != len(body)))
}

func respelledIf(differs bool) fidelity {
	if differs {
		return respelled
	}
	return verbatim
}

func valueFidelity(value []byte) fidelity {
	switch value[0] {
	case '{':
		return objectFidelity(value)
	case '[':
		worst, compact := verbatim, len("[")
		for element := range sio.Elements(value) {
			worst, compact = max(worst, valueFidelity(element)), compact+len(element)+len(",")
		}
		return max(worst, respelledIf(max(compact, len("[]")) != len(value)))
	case '"':
		return respelledIf(bytes.Contains(value, []byte(`\u`)) || bytes.Contains(value, []byte(`\/`)))
	case 't', 'f', 'n':
		return verbatim
	}
	return numberFidelity(value)
}

func objectFidelity(object []byte) fidelity {
	worst, compact := verbatim, len("{")
	seen := map[string]bool{}
	for key, value := range sio.Members(object) {
		if seen[string(key)] {
			return altered
		}
		seen[string(key)] = true
		isIndex := len(bytes.TrimLeft(key, "0123456789")) == 0 // such keys move to the front
		worst = max(worst, valueFidelity(value), respelledIf(isIndex))
		compact += len(`"":,`) + len(key) + len(value) // short of the truth if the key has an escape
	}
	return max(worst, respelledIf(max(compact, len("{}")) != len(object)))
}

func numberFidelity(number []byte) fidelity {
	const exactDigits = 15
	if len(number) <= exactDigits && !bytes.ContainsAny(number, ".eE") {
		return respelledIf(string(number) == "-0")
	}
	f, err := strconv.ParseFloat(string(number), 64)
	if err != nil {
		return altered
	}
	rewritten, _ := json.Marshal(f) // spells a finite number as JavaScript does
	if !bytes.Equal(significantDigits(number), significantDigits(rewritten)) {
		return altered
	}
	return respelledIf(!bytes.Equal(number, rewritten))
}

func significantDigits(number []byte) []byte {
	if exponent := bytes.IndexAny(number, "eE"); exponent >= 0 {
		number = number[:exponent]
	}
	return bytes.Trim(bytes.ReplaceAll(number, []byte("."), nil), "-0")
}
