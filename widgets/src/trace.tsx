import { TraceApp } from "./components/TraceApp";
import { mount } from "./mount";

export default mount(TraceApp);
